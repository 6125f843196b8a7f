"""The state of a run, and the one jitted function that advances it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float

from dpgeo.data.buckets import first_fit
from dpgeo.data.tokens import Tokens
from dpgeo.evaluation.nll import example_loss
from dpgeo.gradients.groups import mean_loss
from dpgeo.gradients.microbatches import Diagnostics, clipped_sum
from dpgeo.models import sharding
from dpgeo.models.config import DecoderConfig
from dpgeo.models.decoder import Decoder
from dpgeo.models.lora import LoRAStart
from dpgeo.privacy import randomness
from dpgeo.training.microbatching import Footprint, Microbatch, count_bytes
from dpgeo.transforms import chains
from dpgeo.transforms.averaging import AverageState, averaged
from dpgeo.transforms.disk import DiskState, two_point
from dpgeo.trees import Tree


class RunState(NamedTuple):
  """All that a checkpoint needs beside the pretrained weights."""

  params: Tree
  lora_start: Tree  # An SVD may come out otherwise on the machine that resumes.
  optimizer: Tree
  sampling_secret: randomness.Secret

  def trained(self) -> tuple[Tree, Tree]:
    """For `Base.merge`: the weights to evaluate and release, averaged if they are."""
    if (average := chains.find_state(self.optimizer, AverageState)) is None:
      return self.params, self.lora_start
    return _averaged(average, self.params), self.lora_start


_averaged = jax.jit(averaged)


class Base(NamedTuple):
  """The part of a model that training leaves alone."""

  graph: nnx.GraphDef
  weights: Tree

  def merge(self, params: Tree, lora_start: Tree) -> Decoder:
    """The whole model."""
    if _are_adapters(params):
      params = _unstack(params)
    return nnx.merge(self.graph, params, lora_start, self.weights)


Step = Callable[
  [RunState, Base, Tokens, Bool[np.ndarray, " rows"], float],
  tuple[RunState, Diagnostics],
]


def initial_state(
  model: Decoder, tx: optax.GradientTransformation
) -> tuple[RunState, Base]:
  """Splits a model for training: its adapters if it has any, or else all weights."""
  adapted = bool(jax.tree.leaves(nnx.state(model, nnx.LoRAParam)))
  trained = nnx.LoRAParam if adapted else nnx.Param
  graph, params, *others = nnx.split(model, trained, LoRAStart, ...)
  lora_start, weights = others
  params = _stack(params) if adapted else params
  secret = jnp.asarray(randomness.shared_secret())
  with randomness.one_mechanism():
    state = RunState(params, lora_start, tx.init(params), secret)
  return sharding.place(state, model.mesh), Base(graph, weights)


def outline_state(
  model: Callable[[], Decoder], tx: optax.GradientTransformation, mesh: Mesh | None
) -> tuple[RunState, Base]:
  """The shapes, types and shardings of `initial_state`, with nothing allocated."""

  def start() -> tuple[RunState, Base]:
    (made := model()).use_mesh(mesh)
    return initial_state(made, tx)

  return sharding.place(jax.eval_shape(start), mesh)


def footprint(
  model: DecoderConfig,
  state: RunState,
  base: Base,
  mesh: Mesh | None = None,
  *,
  people: bool = False,
) -> Footprint:
  """What a step from this state will need on each device."""
  adapters, gathered = _are_adapters(state.params), 0
  if mesh and mesh.shape["fsdp"] > 1:  # The largest table, twice, and two blocks.
    weights = jax.tree.leaves((state.params, base))
    gathered = 2 * max(x.size * x.dtype.itemsize for x in weights)
    gathered += 2 * count_bytes(weights) * mesh.shape["fsdp"] // model.layers
  whole = 4 * sum(x.size for x in jax.tree.leaves(state.params))
  return Footprint(
    model=model,
    resident=count_bytes((state, base)) + gathered,
    trained=whole if adapters or people else count_bytes(state.params),
    adapters=adapters,
    people=people,
    points=2 if chains.find_state(state.optimizer, DiskState) else 1,
  )


def _are_adapters(params: Tree) -> bool:
  return not isinstance(params, nnx.State)


def _stack(factors: nnx.State) -> Tree:
  """The blocks' factors along a leading axis. Few leaves compile several times sooner.

  Whole weights stay apart, since one-pass clipping does not see through a slice.
  """
  blocks = [block for _, block in sorted(nnx.to_pure_dict(factors)["blocks"].items())]
  return jax.tree.map(lambda *layers: jnp.stack(layers), *blocks)


def _unstack(stacked: Tree) -> nnx.State:
  leaves, structure = jax.tree.flatten(stacked)
  layers = zip(*map(jnp.unstack, leaves), strict=True)
  blocks = [jax.tree.unflatten(structure, map(nnx.LoRAParam, x)) for x in layers]
  return nnx.State({"blocks": dict(enumerate(blocks))})


@functools.lru_cache(maxsize=1)
def make_step(
  recipe: Callable[[Any], optax.GradientTransformationExtraArgs],
  microbatches: tuple[Microbatch, ...],
  mesh: Mesh | None = None,
) -> Step:
  """One lot's step. It reuses the memory of the state that it is given.

  Each row of a batch is one privacy unit: a record, or a person's records. It is cut to
  the first of the buckets of `microbatches` that has room for it, as one must. `recipe`
  gives the optimizer for a learning rate, which is an argument of the step, so that
  runs that differ only in their rate or seed compile once.
  """
  buckets = [microbatch.bucket for microbatch in microbatches]

  def gradient(microbatch: Microbatch, params: Tree, disk: bool) -> Callable[..., Any]:
    replicas: Any = ()
    shards: Any = ()
    if mesh:  # Adapters are gathered once, before the first microbatch.
      replicas, shards = (
        (("data", "fsdp"), ()) if _are_adapters(params) else ("data", "fsdp")
      )
    loss = functools.partial(unit_loss, microbatch=microbatch)
    return clipped_sum(
      two_point(loss) if disk else loss,
      microbatch_size=microbatch.size,
      # Adapters are always written out, and looking for outer products takes a while.
      strategy="dense" if _are_adapters(params) else "auto",
      diagnostics=True,
      replica_axes=replicas,
      shard_axes=shards,
    )

  def advance(
    state: RunState, base: Base, batch: Tokens, mask: Bool[Array, " rows"], rate: Array
  ) -> tuple[RunState, Diagnostics]:
    batch, mask, lora_start = sharding.replicated((batch, mask, state.lora_start), mesh)
    params, disk = state.params, chains.find_state(state.optimizer, DiskState)
    if _are_adapters(params):
      params, disk = sharding.replicated((params, disk), mesh)
    frozen = (disk, lora_start, base) if disk else (lora_start, base)
    counts = _extent(batch.is_target), batch.is_target.sum(axis=-1)
    own = first_fit(buckets, *(n.reshape(len(mask), -1).max(axis=1) for n in counts))
    parts = [
      gradient(microbatch, params, bool(disk))(
        params,
        state.optimizer,
        batch.cut(microbatch.bucket.length),
        *frozen,
        mask=mask & (own == i),
        # A fixed key will do: clipped_sum mixes in the secret, the step and the row.
        key=jax.random.key(0),
      )
      for i, microbatch in enumerate(microbatches)
    ]
    summed, diagnostics = functools.reduce(optax.tree.add, parts)
    summed = sharding.place(summed, mesh)  # Each device then draws only its own noise.
    updates, optimizer = recipe(rate).update(summed, state.optimizer, state.params)
    params = optax.apply_updates(state.params, updates)
    state = state._replace(params=params, optimizer=optimizer)
    return sharding.place(state, mesh), sharding.replicated(diagnostics, mesh)

  @functools.partial(jax.jit, donate_argnums=0)
  def step(*arguments: Any) -> tuple[RunState, Diagnostics]:
    if mesh is None:
      return advance(*arguments)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
      return advance(*arguments)

  return step


def unit_loss(
  params: Tree,
  unit: Tokens,
  lora_start: Tree,
  base: Base,
  key: Array,
  microbatch: Microbatch,
) -> Float[Array, ""]:
  """A record's loss, or the mean loss of a person's records."""

  def loss(params: Tree, record: Tokens, key: Array) -> Float[Array, ""]:
    return example_loss(
      base.merge(params, lora_start),
      record,
      nnx.Rngs(dropout=key),
      most_targets=microbatch.bucket.targets,
      frozen_head=_are_adapters(params),
      remat=microbatch.remat,
    )

  def nth(params: Tree, i: Array) -> Float[Array, ""]:
    record = jax.tree.map(lambda x: x[i], unit)
    return loss(params, record, jax.random.fold_in(key, i))

  if unit.ids.ndim == 1:
    return loss(params, unit, key)
  return mean_loss(nth, params, _extent(unit.is_target.any(axis=-1)))


def _extent(flags: Any) -> Array:
  """One past the last true flag on the last axis, or zero."""
  return jnp.max(jnp.where(flags, jnp.arange(flags.shape[-1]) + 1, 0), axis=-1)
