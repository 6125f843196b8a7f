"""Keeps the mechanism single under `pmap` and `shard_map`: one sum and one noise."""

from collections.abc import Hashable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array

from dpgeo import checks
from dpgeo.trees import Tree

AxisName: TypeAlias = Hashable | tuple[Hashable, ...] | None


def batch_axes(batch: Tree, weights: Tree) -> tuple[Hashable, ...]:
  """The axes of `pmap` or `shard_map` along which devices hold different examples."""
  check_auto((batch, weights))
  axes = []
  for axis in _mapped_axes():
    if not all(_is_replicated(x, axis) for x in jax.tree.leaves(batch)):
      axes.append(axis)
    elif not all(_is_replicated(x, axis) for x in jax.tree.leaves(weights)):
      raise checks.UsageError(
        f"shard_map splits the weights along {axis!r}, so no device sees an example's "
        "whole gradient. Replicate them, or shard them under jax.jit instead."
      )
  return tuple(axes)


def per_device(tree: Tree, axes: tuple[Hashable, ...]) -> Tree:
  """Marks `tree` as each device's own along `axes`.

  Under `shard_map`, the gradient with respect to a replicated value is summed across
  devices, which would mix examples before they are clipped.
  """

  def mark(x: Array) -> Array:
    shared = tuple(axis for axis in axes if _is_replicated(x, axis))
    return jax.lax.pcast(x, shared, to="varying") if shared else x

  return jax.tree.map(mark, tree)


def check_auto(tree: Tree) -> None:
  """Refuses arrays that are sharded along Explicit axes, `jax.make_mesh`'s default."""
  if any(any(jax.typeof(x).sharding.spec) for x in jax.tree.leaves(tree)):
    raise checks.UsageError(
      "Arrays are sharded along an Explicit mesh axis, which clipping cannot handle. "
      "Give jax.make_mesh the axis type jax.sharding.AxisType.Auto for each axis."
    )


def check_unmixed(grads: Tree) -> None:
  """Refuses per-example gradients that `shard_map` has summed across devices."""
  for axis in _split_axes():
    if any(_is_replicated(g, axis) for g in jax.tree.leaves(grads)):
      raise checks.UsageError(
        f"The gradients were already summed across devices (axis {axis!r}), before "
        "clipping: shard_map does that for replicated parameters. Use dpgeo.clipped_sum"
        f", or differentiate at jax.lax.pcast(params, {axis!r}, to='varying')."
      )


def sum_across(summed: Tree, axis_name: AxisName) -> Tree:
  """Adds the devices' clipped sums. Refuses to skip that, or to do it twice."""
  axes = _as_tuple(axis_name)
  for axis in _split_axes():
    replicated = [_is_replicated(x, axis) for x in jax.tree.leaves(summed)]
    if axis in axes and any(replicated):
      raise checks.UsageError(
        f"The clipped sum is the same on all devices of axis {axis!r}: it was already "
        "summed, or they hold the same examples. Remove your psum, or else take that "
        "axis out of axis_name."
      )
    if axis not in axes and not all(replicated):
      raise checks.UsageError(
        f"The optimizer runs on each device of axis {axis!r}, but axis_name="
        f"{axis_name!r}, so each would release its own sum. Name the axis in pmap or "
        "shard_map, pass it as axis_name=, and do not psum the gradients yourself."
      )
  return jax.lax.psum(summed, axes) if axes else summed


def from_first_device(x: Array, axis_name: AxisName) -> Array:
  """The first device's `x`. Each device that ran `tx.init` drew its own secret."""
  if not (axes := _as_tuple(axis_name)):
    return x
  return jax.lax.psum(jnp.where(jax.lax.axis_index(axes) == 0, x, 0), axes)


def _mapped_axes() -> tuple[Hashable, ...]:
  return tuple(jax.sharding.get_abstract_mesh().manual_axes)


def _split_axes() -> list[Hashable]:
  return [axis for axis in _mapped_axes() if jax.lax.axis_size(axis) > 1]


def _is_replicated(x: Array, axis: Hashable) -> bool:
  """Whether JAX knows `x` to be the same along `axis`. Under `pmap` it never does."""
  varying = lambda y: jax.typeof(y).manual_axis_type.varying  # noqa: E731
  return axis in varying(jax.lax.axis_index(axis)) and axis not in varying(x)


def _as_tuple(axis_name: AxisName) -> tuple[Hashable, ...]:
  if axis_name is None:
    return ()
  return axis_name if isinstance(axis_name, tuple) else (axis_name,)
