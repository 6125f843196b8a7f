"""Operations on tangent vectors of the rank-r matrices, given as steps of the factors.

A step (D_A, D_B) at a point stands for the matrix D_A B̄ᵀ + Ā D_Bᵀ, of rank at most 2r.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from dpgeo.geometry import newton_schulz
from dpgeo.geometry.fixed_rank import Pair, Point, Tangent, join, reject, split
from dpgeo.geometry.linalg import dot, eigh


def transport(factors: Pair, step: Pair, to: Point) -> Pair:
  """A step of other factors, projected on the tangent space at `to`."""
  left, right = jnp.hstack([step.a, factors.a]), jnp.hstack([factors.b, step.b])
  x, y = dot(left, dot(right.T, to.v)), dot(right, dot(left.T, to.u))
  return join(to, Tangent(dot(to.u.T, x), reject(x, to.u), reject(y, to.v)))


def orthogonalize(at: Point, step: Pair, settings: newton_schulz.NewtonSchulz) -> Pair:
  """Q of the m×n tangent vector, projected back on the tangent space.

  The vector is [U Q_u]·[[K, R_v], [R_u, 0]]·[V Q_v]ᵀ, whose outer factors are
  orthonormal, so Q acts on the 2r×2r core alone.
  """
  k, u_perp, v_perp = split(at, step)
  (q_u, r_u), (q_v, r_v), r = _polar_form(u_perp), _polar_form(v_perp), len(k)
  core = jnp.block([[k, r_v], [r_u, jnp.zeros_like(k)]])
  q = newton_schulz.orthogonalize(core, settings)
  return join(at, Tangent(q[:r, :r], dot(q_u, q[r:, :r]), dot(q_v, q[:r, r:].T)))


def _polar_form(
  x: Float[Array, "m r"],
) -> tuple[Float[Array, "m r"], Float[Array, "r r"]]:
  """X = QR with symmetric R. Q is orthonormal wherever X is not lost in rounding."""
  values, vectors = eigh(dot(x.T, x))
  least = jnp.maximum(8 * jnp.finfo(x.dtype).eps * values[-1], 1e-36)
  root = jnp.sqrt(jnp.maximum(values, least))[None, :]
  return dot(x, dot(vectors / root, vectors.T)), dot(vectors * root, vectors.T)
