"""The state of a run, and the one jitted function that advances it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, Bool, Float

from dpgeo.data.pairs import Tokens
from dpgeo.evaluation.nll import example_loss
from dpgeo.gradients.microbatches import Diagnostics, clipped_sum
from dpgeo.models.decoder import Decoder
from dpgeo.models.lora import LoRAStart
from dpgeo.privacy import randomness
from dpgeo.trees import Tree


class RunState(NamedTuple):
  """All that a checkpoint needs beside the pretrained weights."""

  params: Tree
  lora_start: Tree  # An SVD may come out otherwise on the machine that resumes.
  optimizer: Tree
  sampling_secret: randomness.Secret


class Base(NamedTuple):
  """The part of a model that training leaves alone."""

  graph: nnx.GraphDef
  weights: Tree

  def merge(self, params: Tree, lora_start: Tree) -> Decoder:
    """The whole model."""
    return nnx.merge(self.graph, params, lora_start, self.weights)


Step = Callable[
  [RunState, Base, Tokens, Bool[np.ndarray, " rows"]], tuple[RunState, Diagnostics]
]


def initial_state(
  model: Decoder, tx: optax.GradientTransformation
) -> tuple[RunState, Base]:
  """Splits a model for training: its adapters if it has any, or else all weights."""
  adapted = bool(jax.tree.leaves(nnx.state(model, nnx.LoRAParam)))
  trained = nnx.LoRAParam if adapted else nnx.Param
  graph, params, *others = nnx.split(model, trained, LoRAStart, ...)
  lora_start, weights = others
  secret = jnp.asarray(randomness.os_secret())
  return RunState(params, lora_start, tx.init(params), secret), Base(graph, weights)


def make_step(tx: optax.GradientTransformationExtraArgs, microbatch_size: int) -> Step:
  """One lot's step. It reuses the memory of the state that it is given."""

  def loss(
    params: Tree, example: Tokens, lora_start: Tree, base: Base, key: Array
  ) -> Float[Array, ""]:
    return example_loss(base.merge(params, lora_start), example, nnx.Rngs(dropout=key))

  gradient = clipped_sum(loss, microbatch_size=microbatch_size, diagnostics=True)

  @functools.partial(jax.jit, donate_argnums=0)
  def step(
    state: RunState, base: Base, batch: Tokens, mask: Bool[Array, " rows"]
  ) -> tuple[RunState, Diagnostics]:
    # A fixed key will do: clipped_sum mixes in the mechanism's secret and the step.
    summed, diagnostics = gradient(
      state.params,
      state.optimizer,
      batch,
      state.lora_start,
      base,
      mask=mask,
      key=jax.random.key(0),
    )
    updates, optimizer = tx.update(summed, state.optimizer, state.params)
    params = optax.apply_updates(state.params, updates)
    return state._replace(params=params, optimizer=optimizer), diagnostics

  return step
