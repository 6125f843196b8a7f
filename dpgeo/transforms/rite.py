"""LoRA-RITE (Yen et al., 2025): an adaptive step in Z that no gauge changes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from dpgeo.geometry.fixed_rank import Pair
from dpgeo.geometry.linalg import dot, eigh, map_eigenvalues, pseudoinverse, qr
from dpgeo.transforms.adapters import get_pairs, map_adapters, required, set_pairs
from dpgeo.trees import Tree


class Moments(NamedTuple):
  """One factor's moments, in the basis that the other factor last had."""

  basis: Float[Array, "n r"]
  first: Float[Array, "m r"]
  second: Float[Array, "r r"]
  escaped: Float[Array, ""]


class RiteState(NamedTuple):
  """For each adapter, the moments of A and of B."""

  count: Int[Array, ""]  # type: ignore[assignment]
  moments: list[tuple[Moments, Moments]]


def scale_by_rite(
  *, b1: float = 0.9, b2: float = 0.999, eps: float = 1e-6, escaped_mass: bool = False
) -> optax.GradientTransformation:
  """For A, and likewise for B, with B = UR and P = UᵀU_prev:

      Ḡ = g_A·R⁺
      W ← β₂·PWPᵀ + (1−β₂)·ḠᵀḠ/m
      M ← β₁·MPᵀ + (1−β₁)·Ḡ·((W + ρI)^½ + eps·I)⁻¹
      g_A ← M·R⁺ᵀ

  The β at step t are b·(1−b^(t−1))/(1−b^t), which is Adam's bias correction. Leaves
  that are not LoRA factors pass through.

  Args:
    b1: decay of the first moment.
    b2: decay of the second moment.
    eps: keeps the preconditioner finite.
    escaped_mass: keeps in ρ what W loses as the basis turns. Otherwise ρ = 0.
  """

  def one_factor(
    other: Float[Array, "n r"], grad: Float[Array, "m r"], old: Moments, t: Array
  ) -> tuple[Float[Array, "m r"], Moments]:
    beta1, beta2 = (b * (1 - b ** (t - 1)) / (1 - b**t) for b in (b1, b2))
    u, r = qr(other)
    inverse, p = pseudoinverse(r), dot(u.T, old.basis)
    g, carried = dot(grad, inverse), dot(p, old.second, p.T)
    rho = beta2 * (old.escaped + (_lost(old.second, carried) if escaped_mass else 0))
    w = beta2 * carried + (1 - beta2) * dot(g.T, g) / len(g)
    whitened = dot(g, map_eigenvalues(lambda x: 1 / (jnp.sqrt(x + rho) + eps), w))
    m = beta1 * dot(old.first, p.T) + (1 - beta1) * whitened
    return dot(m, inverse.T), Moments(u, m, w, rho)

  def init(params: Tree) -> RiteState:
    moments = [(_zeros(a, b), _zeros(b, a)) for a, b in get_pairs(params)]
    return RiteState(jnp.zeros((), jnp.int32), moments)

  def update(
    updates: Tree, state: RiteState, params: Tree = None
  ) -> tuple[Tree, RiteState]:
    t = optax.safe_increment(state.count)

    def one_adapter(factors: Pair, grads: Pair, old: tuple[Moments, Moments]) -> Tree:
      step_a, moments_a = one_factor(factors.b, grads.a, old[0], t)
      step_b, moments_b = one_factor(factors.a, grads.b, old[1], t)
      return Pair(step_a, step_b), (moments_a, moments_b)

    factors, grads = get_pairs(required(params)), get_pairs(updates)
    results = map_adapters(one_adapter, factors, grads, state.moments)
    steps, moments = map(list, zip(*results, strict=True))
    return set_pairs(updates, steps), RiteState(t, moments)

  return optax.GradientTransformation(init, update)


def _zeros(own: Float[Array, "*layers m r"], other: Array) -> Moments:
  *layers, _, r = own.shape
  shapes = other.shape, own.shape, (*layers, r, r), layers
  return Moments(*(jnp.zeros(shape, own.dtype) for shape in shapes))


def _lost(before: Float[Array, "r r"], after: Float[Array, "r r"]) -> Float[Array, ""]:
  """The most that one eigenvalue fell, but no more than the trace did."""
  falls = eigh(before)[0] - eigh(after)[0]
  return jax.nn.relu(jnp.minimum(falls.max(), falls.sum()))
