"""`clipped_sum`: a lot's clipped sum, a microbatch at a time."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from dpgeo import checks
from dpgeo.gradients import per_example
from dpgeo.gradients.spreading import Spread
from dpgeo.privacy import devices, randomness
from dpgeo.privacy.clipping import ClippedSum, as_mask, sum_clipped
from dpgeo.privacy.ledger import find_mechanism
from dpgeo.privacy.noise import NoiseState
from dpgeo.privacy.rule import ClipRule
from dpgeo.trees import Tree, path_name, wide_dtype


class Diagnostics(NamedTuple):
  """Un-noised statistics of one lot. ε does not cover them: keep them private."""

  examples: Int[Array, ""]
  clipped: Int[Array, ""]
  loss_sum: Float[Array, ""]


def clipped_sum(
  loss: Callable[..., Array],
  *,
  microbatch_size: int = 16,
  strategy: str = "auto",
  diagnostics: bool = False,
  replica_axes: str | Sequence[str] = (),
  shard_axes: str | Sequence[str] = (),
) -> Callable[..., Any]:
  """Turns one example's loss into a function that clips and sums a lot's gradients.

      summed = clipped_sum(loss)(params, state, batch, *frozen, mask=mask)
      updates, state = tx.update(summed, state, params)

  The function reads how to clip from the optimizer's `state`. It visits only the rows
  that `mask` keeps, `microbatch_size` at a time, so padding costs nothing, memory does
  not grow with the lot, and a varying lot does not recompile. Given `key=`, it passes
  each example a `key=` of its own, which is secret and new at every step.

  Args:
    loss: `loss(params, example, *frozen)`, a pure function, as for `jit`, to a scalar
      that no other example affects.
    microbatch_size: how many examples are differentiated at once. It changes speed and
      memory, and the result only by rounding.
    strategy: "one_pass" keeps the gradient of each weight matrix and embedding as outer
      products, where it finds them; "dense" writes all gradients out; "auto" takes the
      smaller form for each leaf.
    diagnostics: also return `Diagnostics`.
    replica_axes: under `jax.set_mesh`, axes along which `params` are replicated. Each
      device there takes `microbatch_size` examples, and their sums cross once a lot.
    shard_axes: likewise for axes along which they are sharded. Those sums cross at
      every microbatch, so that no device holds a whole one.
  """
  spread = Spread.of(replica_axes, shard_axes)
  checks.integer("microbatch_size", microbatch_size)
  checks.choice("strategy", strategy, per_example.STRATEGIES)
  if not isinstance(loss, Hashable):
    loss = functools.partial(loss)

  def summed(
    params: Tree,
    state: Tree,
    batch: Tree,
    *frozen: Tree,
    mask: Any = None,
    key: Array | None = None,
  ) -> Any:
    rule, noise = find_mechanism(state)
    _check_params(params, rule)
    mask = as_mask(mask, _count_rows(batch), rule)
    axes = devices.batch_axes((batch, mask), (params, frozen))
    key = None if key is None else _secret_key(key, noise, axes)
    arrays = params, batch, frozen, mask, key
    traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(arrays))
    accumulate = _accumulate if traced else _compiled
    total, statistics = accumulate(
      loss, rule, microbatch_size, strategy, axes, spread, *arrays
    )
    return (total, statistics) if diagnostics else total

  return summed


def _accumulate(
  loss: Callable[..., Array],
  rule: ClipRule,
  microbatch_size: int,
  strategy: str,
  axes: tuple[Hashable, ...],
  spread: Spread,
  params: Tree,
  batch: Tree,
  frozen: tuple[Tree, ...],
  mask: Array,
  key: Array | None,
) -> tuple[ClippedSum, Diagnostics]:
  params = devices.per_device(params, axes)
  differentiate = per_example.value_and_gradient(params, rule, strategy)
  count, examples = spread.devices(), jnp.sum(mask, dtype=jnp.int32)
  size = count * min(microbatch_size, -(-len(mask) // count))
  order = jnp.argsort(~mask, stable=True)  # The kept rows come first.

  def one_example(row: Int[Array, ""]) -> Any:
    example = jax.tree.map(lambda x: jnp.asarray(x)[row], batch)
    extra = {} if key is None else {"key": jax.random.fold_in(key, row)}
    return differentiate(lambda p: loss(p, example, *frozen, **extra))

  def sum_of(places: Int[Array, " examples"]) -> Tree:
    kept = places < examples
    values, leaves = jax.vmap(one_example)(order.at[places].get(mode="clip"))
    totals, clipped = sum_clipped(rule, leaves, kept)
    return totals, clipped.sum(), jnp.where(kept, values, 0).sum(dtype=jnp.float32)

  def add_microbatch(i: Int[Array, ""], carry: Tree) -> Tree:
    with jax.named_scope("microbatch"):
      part = spread.map(sum_of, i * size + jnp.arange(size))
    return jax.tree.map(lambda x, y: x + y.astype(x.dtype), carry, part)

  leaves, structure = jax.tree.flatten(params)
  zeros = [jnp.zeros(x.shape, wide_dtype(x)) for x in leaves]
  carry = devices.per_device((zeros, jnp.int32(0), jnp.float32(0)), axes)
  carry = spread.for_each_replica(carry)
  if size:
    carry = jax.lax.fori_loop(0, -(-examples // size), add_microbatch, carry)
  totals, clipped, loss_sum = spread.add_replicas(carry)
  summed = ClippedSum(jax.tree.unflatten(structure, totals), rule)
  return summed, Diagnostics(examples, clipped, loss_sum)


# For calls outside `jit`, which would otherwise compile their loop each time.
_compiled = jax.jit(_accumulate, static_argnums=range(6))


def _secret_key(key: Array, noise: NoiseState, axes: tuple[Hashable, ...]) -> Array:
  """`key`, mixed with the mechanism's secret, the step and the device.

  An example's key follows from its row, and removing one example moves the others'
  rows. That changes nothing only if the keys are independent and unknown.
  """
  randomness.check_key(key)
  step = randomness.step_key(noise.secret, np.uint32(randomness.Stream.DROPOUT))
  words = [noise.count, *jax.random.bits(key, (2,), jnp.uint32)]
  words += [jax.lax.axis_index(axis) for axis in axes]
  return functools.reduce(jax.random.fold_in, words, step)


def _count_rows(batch: Tree) -> int:
  rows = {jnp.shape(x)[:1] for x in jax.tree.leaves(batch)}
  if len(rows) != 1 or rows == {()}:
    shapes = {path_name(p): jnp.shape(x) for p, x in jax.tree.leaves_with_path(batch)}
    raise checks.UsageError(
      f"The batch has shapes {shapes}. Give every leaf one row for each example."
    )
  return rows.pop()[0]


def _check_params(params: Tree, rule: ClipRule) -> None:
  if tuple(jnp.shape(x) for x in jax.tree.leaves(params)) != rule.shapes:
    raise checks.UsageError(
      "The parameters differ in shape from those that made the optimizer's state. Pass "
      "what tx.init was given, and frozen weights after the batch."
    )
