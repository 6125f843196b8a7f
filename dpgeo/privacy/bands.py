"""The memory of banded noise: the last k − 1 steps' noise, which the next one cancels.

With the strategy c, step t releases y_t = x_t + n_t, where

    n_t = (z_t − c_1·n_{t−1} − … − c_{k−1}·n_{t−k+1})/c_0.

What is kept as n is y − x, which includes the noise's rounding to its grid. So y_t
follows from the earlier releases and from (Sx)_t + z_t, which is the mechanism that the
accountant sees.

Where the coordinates move, a linear map T_t first carries each old n to the new ones.
It follows from the parameters, and so from the earlier releases. A record's x then
enters j steps later as c_j·T_{t+j}…T_{t+1}·x, so the same ε holds if no T has a norm
above one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from dpgeo.privacy import devices
from dpgeo.privacy.rule import Coordinates
from dpgeo.trees import Tree, wide_dtype


class Carrier(NamedTuple):
  """How past noise follows coordinates that move with the parameters.

  Attributes:
    frame: from the parameters, all that `carry` needs to know of their coordinates.
    carry: `(old frame, new frame, past noise)`. ε rests on its being linear in each row
      of the noise, with a norm of at most one.
  """

  frame: Callable[[Tree], Tree]
  carry: Callable[[Tree, Tree, Tree], Tree]


# A user's coordinates have none, since nothing could check its norm.
CARRIERS: dict[Coordinates, Carrier] = {}


def carrier_of(coordinates: Coordinates | None) -> Carrier | None:
  """Found by identity, since a user's coordinates need not be hashable."""
  return next((own for of, own in CARRIERS.items() if of is coordinates), None)


class BandedState(NamedTuple):
  """The state of `add_noise` under a plan with bands. Never log or publish it.

  Attributes:
    ledger: its state under any plan.
    past_noise: like the parameters, with a leading axis. Step t's is in row t mod k−1.
    frame: that of the coordinates which `past_noise` is in, if they have a `Carrier`.
  """

  ledger: Any
  strategy: Float[Array, " bands"]
  past_noise: Tree
  frame: Tree = None

  def __repr__(self) -> str:
    return f"BandedState({self.ledger!r}, past_noise=<hidden>)"


def begin(
  ledger: Any, strategy: tuple[float, ...], params: Tree, carrier: Carrier | None
) -> BandedState:
  """The state before the first step."""

  def zeros(x: Array) -> Array:
    one = jnp.zeros_like(x, wide_dtype(x))  # It is sharded as `x` is.
    return jnp.broadcast_to(one, (len(strategy) - 1, *one.shape))

  past = jax.tree.map(zeros, params)
  frame = jax.eval_shape(carrier.frame, params) if carrier else None
  return BandedState(ledger, jnp.float32(strategy), past, optax.tree.zeros_like(frame))


def moved(
  state: BandedState, carrier: Carrier, params: Tree, axis_name: devices.AxisName
) -> BandedState:
  """`state`, with its past noise in the coordinates at `params`."""
  # If devices carried it differently, their releases' difference would show the noise.
  frame = jax.tree.map(
    lambda x: devices.from_first_device(x, axis_name), carrier.frame(params)
  )
  past = carrier.carry(state.frame, frame, state.past_noise)
  return state._replace(past_noise=past, frame=frame)


def correlated(
  noised: Callable[[Tree, Array], Tree],
  total: Tree,
  stddev: Float[Array, ""],
  state: BandedState,
  step: Int[Array, ""],
) -> tuple[Tree, Tree]:
  """The release and the new `past_noise`. `noised(x, stddev)` adds the step's z."""
  c, rows = state.strategy, len(state.strategy) - 1
  weights = c[1 + (step - 1 - jnp.arange(rows)) % rows] / c[0]
  # By position, since nnx.Optimizer gives the gradients another structure.
  sums, structure = jax.tree.flatten(total)
  past, kept_as = jax.tree.flatten(state.past_noise)
  centres = [
    x - jnp.tensordot(weights, n, 1, precision="highest")
    for x, n in zip(sums, past, strict=True)
  ]
  # Without the barrier, XLA may draw the noise once for the release and again, rounded
  # differently, for the memory.
  released = jax.lax.optimization_barrier(noised(centres, stddev / c[0]))
  past = [
    jax.lax.dynamic_update_index_in_dim(n, (y - x).astype(n.dtype), step % rows, 0)
    for x, y, n in zip(sums, released, past, strict=True)
  ]
  return jax.tree.unflatten(structure, released), jax.tree.unflatten(kept_as, past)
