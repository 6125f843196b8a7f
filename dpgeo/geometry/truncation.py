"""The leading singular triplets of a small matrix, without its whole SVD."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from dpgeo.geometry.linalg import cholesky_qr, dot, svd

# A GPU takes SVDs up to this size in one batch, and larger ones one at a time.
_BATCHED_UP_TO = 32
_MOST_ROUNDS = 12
_RESIDUAL = 8  # In roundings of the matrix, as for a backward stable SVD.


class Triplets(NamedTuple):
  """U·diag(s)·Vᵀ, with s in falling order."""

  u: Float[Array, "n r"]
  s: Float[Array, " r"]
  v: Float[Array, "n r"]


def truncated_svd(m: Float[Array, "n n"], rank: int) -> Triplets:
  """The matrix of that rank nearest to `m`.

  It is quick if `m` is near its leading block of that size, as after a small step.
  """

  def whole() -> Triplets:
    u, s, vt = svd(m)
    return Triplets(u[:, :rank], s[:rank], vt[:rank].T)

  if len(m) <= _BATCHED_UP_TO:
    return whole()
  # Under vmap, cond would always run both branches. This runs only if any needs it.
  found, _ = jax.lax.while_loop(
    lambda state: ~state[1],
    lambda state: (whole(), ~state[1]),
    by_subspace_iteration(m, rank),
  )
  return found


def by_subspace_iteration(
  m: Float[Array, "n n"], rank: int
) -> tuple[Triplets, Bool[Array, ""]]:
  """Singular triplets, and whether they are proved to be the leading ones.

  Each round cuts the error by (σ_{r+1}/σ_r)². If MV = US, UᵀM = SVᵀ, and no singular
  value of M − USVᵀ exceeds the least of S, then no matrix of that rank is nearer.
  """
  tolerance = _RESIDUAL * jnp.finfo(m.dtype).eps * jnp.linalg.norm(m)

  def refine(state: tuple) -> tuple:
    rounds, _, _, q, _ = state
    p, _ = cholesky_qr(dot(m, q))
    q, r = cholesky_qr(dot(m.T, p))  # PᵀM = RᵀQᵀ.
    return rounds + 1, jnp.linalg.norm(dot(m, q) - dot(p, r.T)), p, q, r

  leading = jnp.zeros_like(m[:, :rank]) + jnp.eye(len(m), rank, dtype=m.dtype)
  _, residual, p, q, r = jax.lax.while_loop(
    lambda state: (state[0] < _MOST_ROUNDS) & (state[1] > tolerance),
    refine,
    (0, tolerance + jnp.inf, leading, leading, leading[:rank]),
  )
  e, s, ft = svd(r.T)
  rest = (m - dot(p, r.T, q.T)) / s[-1]
  # The fourth powers of its singular values add up to this norm's square.
  proved = (residual <= tolerance) & (jnp.linalg.norm(dot(rest.T, rest)) <= 1)
  return Triplets(dot(p, e), s, dot(q, ft.T)), proved
