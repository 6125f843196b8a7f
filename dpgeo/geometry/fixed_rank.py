"""The manifold of m×n matrices of rank r, reached through factors Z = ABᵀ.

A is m×r and B is n×r. The pair (AR, BR⁻ᵀ) gives the same Z for any invertible R, the
gauge, and nothing here changes Z in a way that depends on it. No m×n matrix is formed.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from dpgeo.geometry.linalg import (
  cholesky_qr,
  dot,
  map_eigenvalues,
  polar,
  svd,
  triangular_inverse,
)
from dpgeo.geometry.truncation import truncated_svd

# Singular values of Z are kept above this fraction of the largest.
SINGULAR_VALUE_FLOOR = 1e-6


class Pair(NamedTuple):
  """Two arrays shaped like the factors: factors, gradients, coordinates or steps."""

  a: Float[Array, "m r"]
  b: Float[Array, "n r"]


class Frame(NamedTuple):
  """A = Q_A R_A and B = Q_B R_B.

  Coordinates are taken in this basis because it is continuous in the factors. An SVD
  basis jumps under one-ulp changes when singular values are equal.
  """

  q_a: Float[Array, "m r"]
  r_a: Float[Array, "r r"]
  q_b: Float[Array, "n r"]
  r_b: Float[Array, "r r"]


class Point(NamedTuple):
  """Z = U·diag(s)·Vᵀ, with the rotation O that gives its balanced factors."""

  u: Float[Array, "m r"]
  s: Float[Array, " r"]
  v: Float[Array, "n r"]
  o: Float[Array, "r r"]

  def factors(self) -> Pair:
    """Ā = US^½O and B̄ = VS^½O, for which ĀᵀĀ = B̄ᵀB̄."""
    root = jnp.sqrt(self.s)[:, None] * self.o
    return Pair(dot(self.u, root), dot(self.v, root))


class Tangent(NamedTuple):
  """The tangent vector UKVᵀ + U⊥Vᵀ + UV⊥ᵀ, whose three terms are orthogonal."""

  k: Float[Array, "r r"]
  u_perp: Float[Array, "m r"]
  v_perp: Float[Array, "n r"]


def frame(factors: Pair) -> Frame:
  """Orthonormal bases of both factors."""
  return Frame(*cholesky_qr(factors.a), *cholesky_qr(factors.b))


def coordinates(at: Frame, grads: Pair) -> Pair:
  """X = GQ_B and Y = (I − Q_BQ_Bᵀ)GᵀQ_A, from the factors' gradients GB and GᵀA.

  G's projection on the tangent space is XQ_Bᵀ + Q_AYᵀ, of squared norm ‖X‖² + ‖Y‖².
  """
  x = dot(grads.a, triangular_inverse(at.r_b))
  y = dot(grads.b, triangular_inverse(at.r_a))
  return Pair(x, reject(y, at.q_b))


def bases(factors: Pair) -> Pair:
  """Q_A and Q_B, shrunk so that neither has a norm above one, however they round."""

  def shrunk(q: Float[Array, "rows r"]) -> Float[Array, "rows r"]:
    squared_norm = jnp.linalg.norm(dot(q.T, q), jnp.inf)  # At least the spectral one.
    q /= jnp.sqrt(jnp.maximum(squared_norm, 1))
    return jnp.where(jnp.isfinite(squared_norm), q, 0)

  at = frame(factors)
  return Pair(shrunk(at.q_a), shrunk(at.q_b))


def carried(old: Pair, new: Pair, tangent: Pair) -> Pair:
  """`coordinates` in the `bases` `new`, of the matrix that has (X, Y) in `old`.

  The map is linear. It lengthens nothing as long as no basis has a norm above one, even
  if none is orthonormal. Leading axes broadcast.
  """
  x, y = tangent.a, reject(tangent.b, old.b)
  new_x = dot(x, dot(old.b.mT, new.b)) + dot(old.a, dot(y.mT, new.b))
  new_y = dot(y, dot(old.a.mT, new.a)) + dot(old.b, dot(x.mT, new.a))
  return Pair(new_x, reject(new_y, new.b))


def locate(factors: Pair) -> Point:
  """The SVD of ABᵀ, with the balanced factors nearest to (A, B)."""
  at = frame(factors)
  e, s, ft = svd(dot(at.r_a, at.r_b.T))
  return _aligned(dot(at.q_a, e), _floored(s), dot(at.q_b, ft.T), factors)


def lift(factors: Pair, tangent: Pair) -> Pair:
  """The step (D_A, D_B) of the balanced factors along the coordinates (X, Y).

  What noise put in Y along Q_B is not tangent and is dropped, which leaves r(m+n−r)
  dimensions.
  """
  at, point = frame(factors), locate(factors)
  u, v = point.u, point.v
  x, y = dot(tangent.a, dot(at.q_b.T, v)), dot(tangent.b, dot(at.q_a.T, u))
  return join(point, Tangent(dot(u.T, x), reject(x, u), reject(y, v)))


def join(point: Point, tangent: Tangent) -> Pair:
  """The step for which D_A B̄ᵀ + Ā D_Bᵀ is `tangent`, with no part along the gauge."""
  u, s, v, o = point
  h, root = tangent.k / (s[:, None] + s[None, :]), jnp.sqrt(s)[None, :]
  return Pair(
    dot(dot(u, h) * root + tangent.u_perp / root, o),
    dot(dot(v, h.T) * root + tangent.v_perp / root, o),
  )


def split(point: Point, step: Pair) -> Tangent:
  """The three terms of D_A B̄ᵀ + Ā D_Bᵀ, which is xVᵀ + Uyᵀ."""
  u, s, v, o = point
  x, y = (dot(d, o.T) * jnp.sqrt(s)[None, :] for d in step)
  return Tangent(dot(u.T, x) + dot(y.T, v), reject(x, u), reject(y, v))


def retract(point: Point, step: Pair) -> Point:
  """The rank-r matrix nearest to Z + D_A B̄ᵀ + Ā D_Bᵀ, from a 2r×2r core."""
  (u, s, v, _), (k, u_perp, v_perp) = point, split(point, step)
  r = len(s)
  r_u, r_v = (map_eigenvalues(jnp.sqrt, dot(w.T, w)) for w in (u_perp, v_perp))

  core = jnp.block([[jnp.diag(s) + k, r_v.T], [r_u, jnp.zeros_like(k)]])
  p, sigma, q = truncated_svd(core, r)
  p1, new_s, q1 = p[:r], _floored(sigma), q[:r]
  new_u = dot(u, p1) + dot(u_perp, q1 / new_s[None, :])
  new_v = dot(v, q1) + dot(v_perp, p1 / new_s[None, :])
  return _aligned(new_u, new_s, new_v, point.factors())


def _aligned(u: Array, s: Array, v: Array, target: Pair) -> Point:
  """Chooses O by Procrustes, so that an optimizer's moments keep their meaning."""
  overlap = jnp.sqrt(s)[:, None] * (dot(u.T, target.a) + dot(v.T, target.b))
  return Point(u, s, v, polar(overlap))


def reject(x: Array, basis: Array) -> Array:
  """(I − QQᵀ)X."""
  return x - dot(basis, dot(basis.mT, x))


def _floored(s: Array) -> Array:
  return jnp.maximum(s, SINGULAR_VALUE_FLOOR * s[0])
