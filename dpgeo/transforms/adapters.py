"""Finds LoRA factors in any pytree.

An adapter is two sibling leaves, `lora_a` (…, in, r) and `lora_b` (…, r, out); leading
axes are stacked layers. Everything past this module sees `Pair(A, B)` with A = `lora_a`
and B = `lora_b`ᵀ.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from dpgeo import checks
from dpgeo.geometry.fixed_rank import Pair
from dpgeo.transforms.batching import map_by_shape
from dpgeo.trees import Tree, path_names, widen

_FACTORS = ("lora_a", "lora_b")


class Adapter(NamedTuple):
  """An adapter's name, and its factors' positions among the leaves of a pytree."""

  name: str
  a: int
  b: int


def lora_factors(params: Tree) -> Tree:
  """Marks the leaves that are LoRA factors."""
  return jax.tree.map_with_path(
    lambda path, _: any(name in _FACTORS for name in path_names(path)), params
  )


def lora_a(params: Tree) -> Tree:
  """Marks each adapter's `lora_a`."""
  return _mark(params, {adapter.a for adapter in find_adapters(params)})


def lora_b(params: Tree) -> Tree:
  """Marks each adapter's `lora_b`."""
  return _mark(params, {adapter.b for adapter in find_adapters(params)})


def _mark(params: Tree, positions: set[int]) -> Tree:
  leaves, structure = jax.tree.flatten(params)
  return jax.tree.unflatten(structure, [i in positions for i in range(len(leaves))])


def required(params: Tree) -> Tree:
  """The parameters, which Optax lets a caller leave out."""
  if params is None:
    raise checks.UsageError(
      "This optimizer needs the parameters. Call tx.update(grads, state, params)."
    )
  return params


def find_adapters(params: Tree) -> list[Adapter]:
  """Every adapter in `params`, which must hold at least one."""
  leaves = jax.tree.leaves_with_path(params)
  siblings: dict[tuple[tuple[str, ...], tuple[str, ...]], dict[str, int]] = {}
  for i, (path, _) in enumerate(leaves):
    names = path_names(path)
    # The factor's name need not be last: NNX wraps each array in a variable.
    if hits := [at for at, name in enumerate(names) if name in _FACTORS]:
      at = hits[-1]
      siblings.setdefault((names[:at], names[at + 1 :]), {})[names[at]] = i
  if not siblings:
    raise checks.UsageError(
      "The parameters hold no LoRA factors. Name each adapter's leaves lora_a "
      "(…, in, r) and lora_b (…, r, out), or use dp_adam or dp_muon for whole matrices."
    )

  adapters = []
  for (prefix, _), found in siblings.items():
    name = ".".join(prefix)
    a, b = (jnp.shape(leaves[found[f]][1]) if f in found else () for f in _FACTORS)
    if min(len(a), len(b)) < 2 or a[:-2] != b[:-2] or a[-1] != b[-2]:
      raise checks.UsageError(
        f"The adapter {name!r} has lora_a: {a or 'missing'} and lora_b: "
        f"{b or 'missing'}. Give it both, with shapes (…, in, r) and (…, r, out)."
      )
    adapters.append(Adapter(name, found["lora_a"], found["lora_b"]))
  return adapters


def get_pairs(tree: Tree) -> list[Pair]:
  """Each adapter's leaves, in the order of `find_adapters`."""
  leaves = jax.tree.leaves(tree)
  return [
    Pair(widen(leaves[a]), widen(leaves[b]).mT) for _, a, b in find_adapters(tree)
  ]


def set_pairs(tree: Tree, pairs: list[Pair]) -> Tree:
  """`tree` with its adapters' leaves replaced."""
  leaves, structure = jax.tree.flatten(tree)
  for (_, a, b), pair in zip(find_adapters(tree), pairs, strict=True):
    leaves[a], leaves[b] = pair.a, pair.b.mT
  return jax.tree.unflatten(structure, leaves)


def map_adapters(
  fn: Callable[..., Tree], *arguments: list[Tree], spread: bool = True
) -> list[Tree]:
  """Calls `fn` on each adapter's arguments, in one batched call for each shape."""
  stacks = [jax.tree.leaves(first)[0].shape[:-2] for first in arguments[0]]
  return map_by_shape(fn, list(zip(*arguments, strict=True)), stacks, spread=spread)


def map_steps(
  fn: Callable[..., Pair], updates: Tree, params: Tree, *more: list[Tree]
) -> Tree:
  """`updates`, with each adapter's replaced by `fn(factors, update, *more)`."""
  factors = get_pairs(required(params))
  return set_pairs(updates, map_adapters(fn, factors, get_pairs(updates), *more))


def per_adapter(fn: Callable[[Pair, Pair], Pair]) -> optax.GradientTransformation:
  """The stateless link that is `map_steps` with `fn`."""
  return optax.stateless(lambda updates, params: map_steps(fn, updates, params))
