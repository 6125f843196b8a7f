"""One batched call for all matrices of one shape, whichever leaves they come from."""

import collections
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from dpgeo.trees import Tree


def map_by_shape(
  fn: Callable[..., Tree],
  items: Sequence[tuple],
  stacks: Sequence[tuple[int, ...]],
  *,
  spread: bool = True,
) -> list[Tree]:
  """`[fn(*item) for item in items]`, where `fn` is written for unstacked arrays.

  Args:
    fn: a function of pytrees of arrays.
    items: the arguments of each call.
    stacks: for each item, the leading axes of stacked layers that all its arrays have.
      Its results get the same.
    spread: under `jax.set_mesh`, gives each device its share of the matrices.
  """
  groups, flat = collections.defaultdict(list), []
  for i, (item, stack) in enumerate(zip(items, stacks, strict=True)):
    flat.append(_restack(item, stack, (math.prod(stack),)))
    groups[tuple((x.shape[1:], x.dtype) for x in jax.tree.leaves(flat[i]))].append(i)

  results: list[Tree] = [None] * len(items)
  for members in groups.values():
    joined = jax.tree.map(lambda *xs: jnp.concatenate(xs), *(flat[i] for i in members))
    leaves, structure = jax.tree.flatten((_spread if spread else jax.vmap)(fn)(*joined))
    sizes = [math.prod(stacks[i]) for i in members]
    parts = [jnp.split(x, np.cumsum(sizes)[:-1]) for x in leaves]
    for i, size, *own in zip(members, sizes, *parts, strict=True):
      results[i] = _restack(jax.tree.unflatten(structure, own), (size,), stacks[i])
  return results


def numbered(tree: Tree) -> Tree:
  """A number of its own for each matrix, and each layer of a stacked one."""
  numbers = itertools.count()
  return jax.tree.map(
    lambda m: np.fromiter(numbers, np.int32, math.prod(m.shape[:-2])).reshape(
      m.shape[:-2]
    ),
    tree,
  )


def _spread(fn: Callable[..., Tree]) -> Callable[..., Tree]:
  """`vmap(fn)`, with whole matrices on each device of the mesh's Auto axes."""
  mesh = jax.sharding.get_abstract_mesh()
  devices = math.prod(mesh.shape[axis] for axis in mesh.auto_axes)
  if devices == 1 or mesh.manual_axes:
    return jax.vmap(fn)
  spec = P(mesh.auto_axes)
  shares = jax.shard_map(
    jax.vmap(fn),
    in_specs=spec,
    out_specs=spec,
    axis_names={*mesh.auto_axes},
    check_vma=False,
  )

  def whole(x: jax.Array) -> jax.Array:  # Joining along a split axis costs traffic.
    return jax.lax.with_sharding_constraint(
      x, P(None, *[P.UNCONSTRAINED] * (x.ndim - 1))
    )

  def filled(x: jax.Array) -> jax.Array:  # Zeros would be singular, and slow.
    padding = [(0, -len(x) % devices)] + [(0, 0)] * (x.ndim - 1)
    return whole(jnp.pad(x, padding, "edge"))

  def mapped(*stacks: Tree) -> Tree:
    count = len(jax.tree.leaves(stacks)[0])
    return jax.tree.map(
      lambda x: whole(x)[:count], shares(*jax.tree.map(filled, stacks))
    )

  return mapped


def _restack(tree: Tree, old: tuple[int, ...], new: tuple[int, ...]) -> Tree:
  return jax.tree.map(lambda x: x.reshape(new + x.shape[len(old) :]), tree)
