"""Approximate orthogonalisation by Newton–Schulz, and its correction for noise."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from dpgeo import checks
from dpgeo.geometry.linalg import dot
from dpgeo.trees import Tree

_QUINTIC = (3.4445, -4.7750, 2.0315)
_MOST_GROWTH = 1000


@dataclasses.dataclass(frozen=True, kw_only=True)
class NewtonSchulz:
  """Settings of the map Q: normalise M to Y, then repeat Y ← p(YYᵀ)Y.

  Attributes:
    steps: q, the number of iterations.
    degree: κ, the degree of the Taylor polynomial.
    polynomial: "taylor" is DP-Muon's p(λ) = Σ_{s≤κ} (2s)!/(4^s s!²)·(1−λ)^s, which
      converges. "quintic" is Muon's 3.4445 − 4.7750λ + 2.0315λ², which lifts small
      singular values faster but leaves them between about 0.7 and 1.2.
    normalization: "frobenius" is M/‖M‖. "capped" is DP-Muon's M/max(1, ‖M‖), under
      which a small M, as from a small clip norm, is hardly orthogonalised.
  """

  steps: int = 5
  degree: int = 2
  polynomial: str = "taylor"
  normalization: str = "frobenius"

  def __post_init__(self) -> None:
    checks.integer("steps", self.steps, minimum=0)
    checks.integer("degree", self.degree)
    checks.choice("polynomial", self.polynomial, ("taylor", "quintic"))
    checks.choice("normalization", self.normalization, ("frobenius", "capped"))
    if self.polynomial == "quintic" and self.degree != 2:
      raise checks.UsageError(
        f"degree={self.degree} applies only to polynomial='taylor'. Leave it at 2."
      )


def orthogonalize(
  m: Float[Array, "m n"], settings: NewtonSchulz
) -> Float[Array, "m n"]:
  """Q(M): M with its singular values moved towards one. Q(0) = 0."""
  if m.shape[0] > m.shape[1]:
    return orthogonalize(m.T, settings).T
  least = 1.0 if settings.normalization == "capped" else 1e-18
  y = m / jnp.maximum(jnp.linalg.norm(m), least)
  stride = _safe_stride(settings) if m.shape[1] > 2 * m.shape[0] else 1
  rounds, rest = divmod(settings.steps, stride)
  y = jax.lax.fori_loop(0, rounds, lambda _, y: _iterate(y, stride, settings), y)
  return _iterate(y, rest, settings) if rest else y


def orthogonalize_debiased(
  m: Float[Array, "m n"], probes: Float[Array, "J m n"], settings: NewtonSchulz
) -> Float[Array, "m n"]:
  """`debiased` for Q of a whole matrix."""
  return debiased(lambda x: orthogonalize(x, settings), m, probes)


def debiased(q: Callable[[Tree], Tree], m: Tree, probes: Tree) -> Tree:
  """2Q(M) − (1/2J)·Σ_j [Q(M + P_j) + Q(M − P_j)], for probes along a leading axis.

  Noise of standard deviation ρ in M biases Q(M) by O(ρ²). Probes P_j ~ N(0, ρ²I) add
  that bias a second time, and extrapolating back leaves O(ρ⁴).
  """

  def add_pair(total: Tree, probe: Tree) -> tuple[Tree, None]:
    above, below = (q(jax.tree.map(op, m, probe)) for op in (jnp.add, jnp.subtract))
    return jax.tree.map(lambda t, x, y: t + (x + y), total, above, below), None

  probed, _ = jax.lax.scan(add_pair, jax.tree.map(jnp.zeros_like, m), probes)
  count = len(jax.tree.leaves(probes)[0])
  return jax.tree.map(lambda x, total: 2 * x - total / (2 * count), q(m), probed)


def _iterate(
  y: Float[Array, "m n"], steps: int, settings: NewtonSchulz
) -> Float[Array, "m n"]:
  """Y ← p(YYᵀ)Y, `steps` times, with two products that involve Y's long side.

  With P = p(G), the next Gram matrix is PGP, so the steps between need only G.
  """
  gram = dot(y, y.T)
  product = p = _polynomial(gram, settings)
  for _ in range(steps - 1):
    gram = dot(p, gram, p)
    p = _polynomial(gram, settings)
    product = dot(p, product)
  return dot(product, y)


def _safe_stride(settings: NewtonSchulz) -> int:
  """How many steps G can take alone. Each multiplies its rounding errors by p(0)²."""
  lift = _QUINTIC[0] if settings.polynomial == "quintic" else sum(_taylor(settings))
  return max(1, int(math.log(_MOST_GROWTH, lift**2)))


def _taylor(settings: NewtonSchulz) -> list[float]:
  return [math.comb(2 * s, s) / 4**s for s in range(settings.degree + 1)]


def _polynomial(
  gram: Float[Array, "m m"], settings: NewtonSchulz
) -> Float[Array, "m m"]:
  """p(YYᵀ), by Horner's rule."""
  identity = jnp.eye(len(gram), dtype=gram.dtype)
  if settings.polynomial == "quintic":
    x, coefficients = gram, list(_QUINTIC)
  else:
    x, coefficients = identity - gram, _taylor(settings)
  p = coefficients[-1] * x + coefficients[-2] * identity
  for c in reversed(coefficients[:-2]):
    p = dot(p, x) + c * identity
  return p
