"""The links of PRISM (Wang and Zhang, arXiv 2606.00944).

Between `lift_to_factors` and `retract`, updates are steps of the balanced factors
(Ā, B̄) nearest to the parameters, which makes the method invariant under every gauge.
Each link finds that point anew; within one jitted step XLA computes it once. Leaves
that are not LoRA factors pass through.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from dpgeo import checks
from dpgeo.geometry import fixed_rank
from dpgeo.geometry.fixed_rank import Pair
from dpgeo.geometry.linalg import dot, map_eigenvalues
from dpgeo.privacy import bands, levels
from dpgeo.transforms.adam import first_moment
from dpgeo.transforms.adapters import (
  get_pairs,
  map_adapters,
  per_adapter,
  required,
  set_pairs,
)
from dpgeo.transforms.starts import check_start
from dpgeo.trees import Tree

_MAX_CONDITION = 1e4  # Of the second moment.


def tangent_coordinates(params: Tree) -> Callable[[Tree], Tree]:
  """For `privatize(coordinates=)`: maps one example's gradient to its (X, Y).

  The mechanism clips and noises these as ordinary arrays, so the guarantee does not
  depend on how accurately they are computed.
  """
  # Each device needs every frame, for examples of its own.
  everywhere = functools.partial(map_adapters, spread=False)
  frames = everywhere(fixed_rank.frame, get_pairs(params))
  return lambda grads: set_pairs(
    grads, everywhere(fixed_rank.coordinates, frames, get_pairs(grads))
  )


def _bases(params: Tree) -> list[Pair]:
  return map_adapters(fixed_rank.bases, get_pairs(required(params)), spread=False)


def _carried(old: list[Pair], new: list[Pair], noise: Tree) -> Tree:
  """Each row of the past noise, projected on the new tangent spaces."""
  return set_pairs(noise, list(map(fixed_rank.carried, old, new, get_pairs(noise))))


bands.CARRIERS[tangent_coordinates] = bands.Carrier(_bases, _carried)


def lift_to_factors() -> optax.GradientTransformation:
  """Turns tangent coordinates into a step (D_A, D_B) of the balanced factors."""

  def init(params: Tree) -> optax.EmptyState:
    check_start(params)
    return optax.EmptyState()

  return optax.GradientTransformation(init, per_adapter(fixed_rank.lift).update)


class RankAdamState(NamedTuple):
  """For each adapter, the factors' first moments and their r×r second moments."""

  count: Int[Array, ""]  # type: ignore[assignment]
  mu: list[Pair]
  nu: list[Pair]


def scale_by_rank_adam(
  noise_stddev: float,
  *,
  b1: float = 0.9,
  b2: float = 0.999,
  eps: float = 1e-8,
  floor: str = "constant",
  floor_scale: float = 0.5,
) -> optax.GradientTransformation:
  """D ← m̂·Ŵ^-½ for each factor, where m averages D and W averages DᵀD/rows.

  Ŵ's eigenvalues are raised to a floor, which limits how far noise is amplified. Under
  a plan with bands, m takes the place of m̂.

  Args:
    noise_stddev: τ, from `dpgeo.noise_stddev`.
    b1: decay of the first moment.
    b2: decay of the second moment.
    eps: added to Ŵ's eigenvalues.
    floor: "constant" is c·τ², as in the authors' code. "gram" is c·τ²·tr((B̄ᵀB̄)⁻¹)/r,
      as in their paper.
    floor_scale: c.
  """
  checks.choice("floor", floor, ("constant", "gram"))

  def gram(d: Float[Array, "... rows r"]) -> Float[Array, "... r r"]:
    return dot(d.mT, d) / d.shape[-2]

  def direction(least: Array | float, factors: Pair, mu: Pair, nu: Pair) -> Pair:
    if floor == "gram":
      least *= jnp.mean(1 / fixed_rank.locate(factors).s)

    def inverse_root(values: Float[Array, " r"]) -> Float[Array, " r"]:
      values += eps
      return (
        jnp.maximum(values, jnp.maximum(least, values.max() / _MAX_CONDITION)) ** -0.5
      )

    return jax.tree.map(lambda m, w: dot(m, map_eigenvalues(inverse_root, w)), mu, nu)

  def init(params: Tree) -> RankAdamState:
    mu = jax.tree.map(jnp.zeros_like, get_pairs(params))
    return RankAdamState(jnp.zeros((), jnp.int32), mu, jax.tree.map(gram, mu))

  def update(
    updates: Tree, state: RankAdamState, params: Tree = None
  ) -> tuple[Tree, RankAdamState]:
    steps, count = get_pairs(updates), optax.safe_increment(state.count)
    mu = optax.tree.update_moment(steps, state.mu, b1, 1)
    nu = optax.tree.update_moment(jax.tree.map(gram, steps), state.nu, b2, 1)
    variance = levels.in_second_moment(noise_stddev, b2, count)
    directions = map_adapters(
      functools.partial(direction, floor_scale * variance),
      get_pairs(required(params)),
      first_moment(mu, b1, count, noise_stddev),
      optax.tree.bias_correction(nu, b2, count),
    )
    return set_pairs(updates, directions), RankAdamState(count, mu, nu)

  return optax.GradientTransformation(init, update)


def add_decayed_factors(weight_decay: float) -> optax.GradientTransformation:
  """D ← D + λ·(Ā, B̄): AdamW's decay of both factors, whatever their gauge."""

  def decay(factors: Pair, step: Pair) -> Pair:
    return optax.tree.add_scale(
      step, weight_decay, fixed_rank.locate(factors).factors()
    )

  return per_adapter(decay)


def retract() -> optax.GradientTransformation:
  """Takes the step in Z and returns to rank r.

  The update is new − old factors, so this comes last, after the learning rate.
  """

  def move(factors: Pair, step: Pair) -> Pair:
    new = fixed_rank.retract(fixed_rank.locate(factors), step).factors()
    return Pair(new.a - factors.a, new.b - factors.b)

  return per_adapter(move)
