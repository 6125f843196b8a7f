"""DiSK (arXiv 2410.03883): a low-pass filter, and a gradient that makes up for its lag.

    g̃ = privatize(a·∇f(x + γd) + (1−a)·∇f(x)),   a = (1−κ)/(κγ),   g ← (1−κ)g + κg̃

d is the last step, which is already private. Each example's two gradients are clipped
as one, so ε is unchanged.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from dpgeo import checks
from dpgeo.transforms import chains
from dpgeo.transforms.adapters import required
from dpgeo.trees import Tree, widen


class DiskState(NamedTuple):
  """The filter's output, the parameters before the last step, and a and γ."""

  started: Bool[Array, ""]
  filtered: Tree
  previous: Tree
  weight: Float[Array, ""]
  reach: Float[Array, ""]


def disk_filter(kappa: float = 0.7, gamma: float = 0.5) -> optax.GradientTransformation:
  """g ← (1−κ)g + κg̃, from the first g̃. It goes directly after `privatize`.

  Differentiate `two_point(loss)` with it. With a plain loss it is a filter that lags.
  Before `retract`, start from balanced factors, as dpgeo's starts are: the first
  step would otherwise change the gauge, and the second look ahead along that change.
  """
  if not isinstance(kappa, jax.Array):
    checks.number("kappa", kappa, 0, 1, ends="(]")
  if not isinstance(gamma, jax.Array):
    checks.number("gamma", gamma, 0)

  def settings() -> tuple[Array, Array]:
    return jnp.float32((1 - kappa) / (kappa * gamma)), jnp.float32(gamma)

  def init(params: Tree) -> DiskState:
    wide = jax.tree.map(widen, params)
    filtered, previous = optax.tree.zeros_like((wide, wide))
    return DiskState(jnp.array(False), filtered, previous, *settings())

  def update(
    updates: Tree, state: DiskState, params: Tree = None
  ) -> tuple[Tree, DiskState]:
    gain = jnp.where(state.started, kappa, 1)
    filtered = jax.tree.map(
      lambda g, new: g + gain * (new - g), state.filtered, updates
    )
    previous = jax.tree.map(lambda x: widen(x).copy(), required(params))
    return filtered, DiskState(jnp.array(True), filtered, previous, *settings())

  return optax.GradientTransformation(init, update)


def two_point(loss: Callable[..., Array]) -> Callable[..., Array]:
  """From `loss(params, example, *frozen)` to `(params, example, state, *frozen)`.

  The result is a·loss(x + γd) + (1−a)·loss(x), for the `disk_filter` in the optimizer's
  state. It takes twice the time and memory:

      summed = clipped_sum(two_point(loss))(params, state, batch, state, mask=mask)
  """
  return _TwoPoint(loss if isinstance(loss, Hashable) else functools.partial(loss))


@dataclasses.dataclass(frozen=True)
class _TwoPoint:
  """Equal for equal losses, so that `clipped_sum` compiles it once."""

  loss: Callable[..., Array]

  def __call__(
    self, params: Tree, example: Tree, state: Tree = None, *frozen: Tree, **extra: Any
  ) -> Array:
    if (disk := chains.find_state(state, DiskState)) is None:
      raise checks.UsageError(
        "two_point found no disk_filter. Put one directly after dpgeo.privatize, and "
        "pass the optimizer's state as the first argument after the batch."
      )
    # By position, since nnx.Optimizer wraps each array of its state.
    started, a, gamma = jax.tree.leaves((disk.started, disk.weight, disk.reach))
    previous, reach = iter(jax.tree.leaves(disk.previous)), jnp.where(started, gamma, 0)

    def onward(x: Array) -> Array:
      return x + jax.lax.stop_gradient(reach * (x - next(previous))).astype(x.dtype)

    ahead, here = (
      self.loss(point, example, *frozen, **extra)
      for point in (jax.tree.map(onward, params), params)
    )
    return a * ahead + (1 - a) * here
