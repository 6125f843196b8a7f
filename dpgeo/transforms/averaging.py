"""A running average of the weights, which averages their noise away."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int

from dpgeo import checks
from dpgeo.geometry import averages
from dpgeo.geometry.fixed_rank import Pair
from dpgeo.transforms import chains
from dpgeo.transforms.adapters import (
  get_pairs,
  lora_factors,
  map_adapters,
  required,
  set_pairs,
)
from dpgeo.trees import Tree, widen


class AverageState(NamedTuple):
  """The average so far.

  Attributes:
    weights: like the parameters, with None for the LoRA factors.
    products: for each adapter, factors of rank 2r of the average of Z.
  """

  count: Int[Array, ""]  # type: ignore[assignment]
  weights: Tree
  products: list[Pair]


def average_weights(decay: float) -> optax.GradientTransformation:
  """Keeps the mean of the weights after each step, in which age t counts `decay`^t.

  It is the last link, and changes no update. `averaged` reads the result. Of an
  adapter it averages Z = ABᵀ, since a mean of factors would depend on their gauge.
  """
  checks.hyperparameter("decay", decay, 1)

  def init(params: Tree) -> AverageState:
    doubled = jax.tree.map(lambda x: jnp.concatenate([x, x], -1), _pairs(params))
    zeros = optax.tree.zeros_like((_others(params), doubled))
    return AverageState(jnp.zeros((), jnp.int32), *zeros)

  def update(
    updates: Tree, state: AverageState, params: Tree = None
  ) -> tuple[Tree, AverageState]:
    new = optax.apply_updates(required(params), updates)
    count = optax.safe_increment(state.count)
    share = (1 - decay) / (1 - decay**count)
    weights = jax.tree.map(
      lambda mean, x: mean + share * (x - mean), state.weights, _others(new)
    )
    products = map_adapters(
      lambda mean, z: averages.blend(mean, z, share), state.products, _pairs(new)
    )
    return updates, AverageState(count, weights, products)

  return optax.GradientTransformation(init, update)


def averaged(state: Tree, params: Tree) -> Tree:
  """The average in an optimizer's state, to use in place of `params`.

  Each adapter is the matrix of rank r nearest to its average. Before the first step,
  the result is `params`.
  """
  if (found := chains.find_state(state, AverageState)) is None:
    raise checks.UsageError(
      "This state holds no average. Use optax.chain(tx, dpgeo.average_weights(0.9))."
    )

  def nearest(mean: Pair, z: Pair) -> Pair:  # Near z, in case a start is subtracted.
    return averages.rotated_onto(averages.truncate(mean, z.a.shape[1]), z)

  result = jax.tree.map(lambda x, w: x if w is None else w, params, found.weights)
  if found.products:
    result = set_pairs(result, map_adapters(nearest, found.products, _pairs(params)))
  return jax.tree.map(
    lambda mean, x: jnp.where(found.count > 0, mean.astype(x.dtype), x), result, params
  )


def _pairs(params: Tree) -> list[Pair]:
  return get_pairs(params) if any(jax.tree.leaves(lora_factors(params))) else []


def _others(params: Tree) -> Tree:
  return jax.tree.map(
    lambda x, factor: None if factor else widen(x), params, lora_factors(params)
  )
