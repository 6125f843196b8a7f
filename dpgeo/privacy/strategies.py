"""The matrix S of banded noise (Choquette-Choo et al. 2023, arXiv 2306.08153).

S is lower triangular and Toeplitz, so its first column's k entries, the strategy, say
all. The run's noise is S⁻¹Z. The guarantee needs only that their norm is at most one:
everything else here decides how well the noise cancels.
"""

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction

import jax
import numpy as np
import optax
from jaxtyping import Float
from scipy import optimize, signal

from dpgeo import checks

MOST_BANDS = 256
# A longer run is weighed as one of so many steps, with its schedule compressed.
HORIZON = 2048
_DIGITS = 4
_MOST_VARIANCE = 1e6  # Of one step's noise, over that of Z.

_Series = Float[np.ndarray, " steps"]


def checked(strategy: Iterable[float], bands: int) -> tuple[float, ...]:
  """Returns a strategy under which the plan's ε holds."""
  entries = tuple(checks.number("strategy", x, -1, 1, ends="[]") for x in strategy)
  if len(entries) != bands:
    raise checks.UsageError(
      f"strategy has {len(entries)} entries, but bands={bands}. Give one for each "
      "band, or strategy=() to have one fitted."
    )
  if (square := sum(Fraction(x) ** 2 for x in entries)) > 1 + 1e-12:
    raise checks.UsageError(
      f"strategy has norm {math.sqrt(square):.13g}, and above 1 the stated ε would not "
      "hold. Divide it by its norm, in float64."
    )
  with np.errstate(over="ignore", invalid="ignore"):
    bounded = (
      entries[0] > 0 and np.sum(response(entries, HORIZON) ** 2) < _MOST_VARIANCE
    )
  if not bounded:
    raise checks.UsageError(
      "Under this strategy the noise would grow without bound. Use positive entries "
      "that decrease, or strategy=() to have one fitted."
    )
  return entries


def response(strategy: Sequence[float], steps: int, momentum: float = 0.0) -> _Series:
  """What one draw of Z adds to the momentum buffer, in its own step and later ones."""
  denominator = np.convolve(strategy or (1.0,), (1, -momentum))
  return signal.lfilter([1.0], denominator, signal.unit_impulse(min(steps, HORIZON)))


def variance(strategy: Sequence[float], steps: int, momentum: float = 0.0) -> float:
  """Of the noise in the momentum buffer, averaged over the steps, for a unit Z."""
  variances = np.cumsum(response(strategy, steps, momentum) ** 2)
  return float(variances.sum() + (steps - len(variances)) * variances[-1]) / steps


class Workload:
  """What an optimizer sums: heavy-ball momentum, times its schedule's rates.

  One that is `normalized` divides by the size of the noise, as Adam and Muon do. About
  one step's noise is taken never to cancel under it, which keeps that size small.
  """

  def __init__(
    self,
    steps: int,
    momentum: float = 0.0,
    schedule: optax.ScalarOrSchedule | None = None,
    normalized: bool = False,
  ) -> None:
    self.steps = min(steps, HORIZON)
    self.momentum = checks.number("momentum", momentum, 0, 1, ends="[)")
    index = np.arange(self.steps)
    rates = _rates(schedule, index * steps // self.steps)
    # The updates of steps s and t are both in the weights from step max(s, t) on. A
    # draw may enter at any step, so the entries add up along each diagonal.
    self._gram = np.outer(rates, rates) * (self.steps - np.maximum.outer(index, index))
    for row in index[-2::-1]:
      self._gram[row, :-1] += self._gram[row + 1, 1:]
    if normalized:
      h = response((), self.steps, self.momentum)
      self._gram[index, index] += (h @ self._gram @ h) / (h @ h) / self.steps

  def error(self, strategy: Sequence[float]) -> float:
    """The root mean square of the noise in the weights, over that of S = I."""
    own, usual = (response(s, self.steps, self.momentum) for s in (strategy, ()))
    return math.sqrt((own @ self._gram @ own) / (usual @ self._gram @ usual))

  def best_strategy(self, bands: int) -> tuple[float, ...]:
    """The one of least error among those that decrease, whose inverses are stable."""

    def objective(log_ratios: np.ndarray) -> tuple[float, np.ndarray]:
      c = np.exp(np.cumsum([0, *log_ratios]))
      h = response(tuple(c), self.steps, self.momentum)
      error = h @ (pull := self._gram @ h)
      slope = signal.lfilter([1.0], c, h)  # ∂h/∂c_j is minus this, delayed by j.
      by_entry = [-pull[j:] @ slope[: self.steps - j] for j in range(bands)]
      by_log = 2 * c * (np.array(by_entry) / error + c / (c @ c))
      return math.log(error * (c @ c)), np.cumsum(by_log[:0:-1])[::-1]

    start = np.log(1 - 0.5 / np.arange(1, bands))  # The square root of a running sum.
    bounds = [(-10, -1e-3)] * (bands - 1)
    tight = {"ftol": 1e-15, "gtol": 1e-10}
    found = optimize.minimize(objective, start, jac=True, bounds=bounds, options=tight)
    c = np.exp(np.cumsum([0, *found.x]))
    # Rounded down, the norm stays below one, and other machines find the same entries.
    return tuple((np.floor(c / np.linalg.norm(c) * 10**_DIGITS) / 10**_DIGITS).tolist())


def _rates(schedule: optax.ScalarOrSchedule | None, steps: np.ndarray) -> _Series:
  if not callable(schedule):
    return np.ones(len(steps))
  with jax.ensure_compile_time_eval():
    try:
      rates = np.asarray(jax.vmap(schedule)(steps), np.float64)
    except jax.errors.JAXTypeError:  # It is plain Python.
      rates = np.array([schedule(step) for step in steps.tolist()], np.float64)
  if not (np.isfinite(rates).all() and rates.any()):
    raise checks.UsageError(
      "schedule gives rates that are not finite, or only zeros. Pass the optimizer's "
      "learning rate as a function of the step."
    )
  return rates
