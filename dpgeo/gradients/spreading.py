"""Spreads a microbatch over the devices of a mesh, under `jit`."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Int

from dpgeo import checks
from dpgeo.trees import Tree


class Spread(NamedTuple):
  """The mesh's axes that split the examples. With none, every method does nothing.

  Attributes:
    replica_axes: each place along these keeps a sum of its own until the lot ends.
    shard_axes: the sums along these are added at every microbatch.
  """

  replica_axes: tuple[str, ...] = ()
  shard_axes: tuple[str, ...] = ()

  @classmethod
  def of(
    cls, replica_axes: str | Sequence[str], shard_axes: str | Sequence[str]
  ) -> Self:
    """From one name, or several, for each kind."""
    kinds = replica_axes, shard_axes
    return cls(*((kind,) if isinstance(kind, str) else tuple(kind) for kind in kinds))

  def devices(self) -> int:
    """Among how many the examples are split."""
    axes, known = sum(self, ()), jax.sharding.get_abstract_mesh().auto_axes
    if len({*axes} & {*known}) < len(axes):
      raise checks.UsageError(
        f"replica_axes and shard_axes name {axes}, but the current mesh has the Auto "
        f"axes {known}. Name each once, and call the step under jax.set_mesh(mesh)."
      )
    return _size(axes)

  def for_each_replica(self, totals: Tree) -> Tree:
    """A copy of `totals` for each replica."""
    if not any(self):
      return totals
    count = _size(self.replica_axes)
    return self._apart(
      jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), totals)
    )

  def map(self, fn: Callable[[Array], Tree], places: Int[Array, " examples"]) -> Tree:
    """`fn` of each replica's share of `places`."""
    if not any(self):
      return fn(places)
    shares = places.reshape(_size(self.replica_axes), -1)
    return self._apart(jax.vmap(fn)(jax.lax.with_sharding_constraint(shares, P(*self))))

  def add_replicas(self, totals: Tree) -> Tree:
    """The one exchange among replicas."""
    return jax.tree.map(lambda x: x.sum(axis=0), totals) if any(self) else totals

  def _apart(self, tree: Tree) -> Tree:
    def one(x: Array) -> Array:
      spec = P(self.replica_axes, *[P.UNCONSTRAINED] * (x.ndim - 1))
      return jax.lax.with_sharding_constraint(x, spec)

    return jax.tree.map(one, tree)


def _size(axes: Sequence[str]) -> int:
  return math.prod(jax.sharding.get_abstract_mesh().shape[axis] for axis in axes)
