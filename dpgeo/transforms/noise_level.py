"""What links share that know ρ, the size of the noise in a heavy-ball buffer."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from dpgeo import checks
from dpgeo.privacy import devices, randomness
from dpgeo.trees import Tree


class LevelState(NamedTuple):
  """The step count."""

  count: Int[Array, ""]  # type: ignore[assignment]


class ProbeState(NamedTuple):
  """The step count, and the stream that the probes are drawn from."""

  count: Int[Array, ""]  # type: ignore[assignment]
  secret: randomness.Secret


def with_noise_level(
  fn: Callable[[Tree, Tree, Array], Tree], noise_stddev: float, momentum: float
) -> optax.GradientTransformation:
  """The link whose update is `fn(updates, params, ρ)`."""
  checks.hyperparameter("momentum", momentum, 1)

  def update(
    updates: Tree, state: LevelState, params: Tree = None
  ) -> tuple[Tree, LevelState]:
    t = optax.safe_increment(state.count)
    return fn(updates, params, _level(noise_stddev, momentum, t)), LevelState(t)

  return optax.GradientTransformation(
    lambda _: LevelState(jnp.zeros((), jnp.int32)), update
  )


def with_probes(
  fn: Callable[[Tree, Tree, Array, Array], Tree],
  noise_stddev: float,
  momentum: float,
  key: Array | None,
  axis_name: devices.AxisName,
) -> optax.GradientTransformation:
  """The link whose update is `fn(updates, params, ρ, a key of this step's own)`."""
  checks.hyperparameter("momentum", momentum, 1)

  def init(params: Tree) -> ProbeState:
    del params
    secret = randomness.new_secret(key, randomness.Stream.PROBES)
    return ProbeState(jnp.zeros((), jnp.int32), secret)

  def update(
    updates: Tree, state: ProbeState, params: Tree = None
  ) -> tuple[Tree, ProbeState]:
    t = optax.safe_increment(state.count)
    draw = randomness.step_key(devices.from_first_device(state.secret, axis_name), t)
    rho = _level(noise_stddev, momentum, t)
    return fn(updates, params, rho, draw), ProbeState(t, state.secret)

  return optax.GradientTransformation(init, update)


def _level(tau: float, beta: float, t: Int[Array, ""]) -> Float[Array, ""]:
  """ρ = τ·√((1−β^2t)/(1−β²))."""
  return tau * jnp.sqrt((1 - beta ** (2 * t)) / (1 - beta**2))
