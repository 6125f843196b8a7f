"""How much noise there is in a step, and in what an optimizer accumulates."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from dpgeo.privacy import strategies
from dpgeo.privacy.plan import PrivacyPlan


class _Banded(float):
  """A τ that knows how its steps are correlated, until arithmetic makes it a float."""

  response: Float[np.ndarray, " steps"]  # What one standard normal adds to each step.


def of(plan: PrivacyPlan, tau: float) -> float:
  """The noise in one step, for draws whose standard deviation is `tau`."""
  if plan.bands == 1:
    return tau
  level = _Banded(tau * math.sqrt(strategies.variance(plan.strategy, plan.steps)))
  level.response = tau * strategies.response(plan.strategy, plan.steps)
  return level


def is_correlated(tau: float) -> bool:
  """Whether this level is that of a plan with bands."""
  return isinstance(tau, _Banded)


def in_buffer(tau: float, momentum: float, t: Int[Array, ""]) -> Float[Array, ""]:
  """ρ, the standard deviation of the noise in a heavy-ball buffer after `t` steps."""
  if not isinstance(tau, _Banded):
    return tau * jnp.sqrt((1 - momentum ** (2 * t)) / (1 - momentum**2))
  lags = jnp.arange(len(tau.response))
  filtered = jnp.convolve(tau.response, momentum**lags, precision="highest")[lags]
  return jnp.sqrt(jnp.sum(filtered**2, where=lags < t))


def in_second_moment(tau: float, decay: float, t: Int[Array, ""]) -> Array | float:
  """The noise's part of Adam's bias-corrected second moment after `t` steps."""
  if not isinstance(tau, _Banded):
    return tau**2
  # A lag adds its square to the variance of each step from its own on.
  lags = jnp.arange(len(tau.response))
  shares = (1 - decay ** jnp.maximum(t - lags, 0)) / (1 - decay**t)
  return jnp.sum(tau.response**2 * shares)


def in_mean(plan: PrivacyPlan, momentum: float = 0.0) -> float:
  """The noise in a step's mean gradient, or in their buffer, over the clip norm.

  It is the root mean square over the run. Adam divides its step by the first, and Muon
  by the second.
  """
  variance = strategies.variance(plan.strategy, plan.steps, momentum)
  return plan.noise_multiplier / plan.lot_size * math.sqrt(variance)
