"""How much a test score owes to the choice of test inputs."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

RESAMPLES = 2000

Interval = tuple[float, float]


class Counts(NamedTuple):
  """A score that is a function of sums over the inputs."""

  each: Float[np.ndarray, "inputs k"]
  score: Callable[[Float[np.ndarray, " k"]], float]

  @classmethod
  def mean(cls, values: list[float]) -> "Counts":
    """The mean of one value for each input."""
    return cls(np.c_[values, np.ones(len(values))], lambda sums: sums[0] / sums[1])

  def resampled(self) -> Float[np.ndarray, " resamples"]:
    """Scores of inputs drawn with replacement. Every model gets the same draws."""
    rng, n = np.random.default_rng(0), len(self.each)
    draws = (rng.integers(n, size=n) for _ in range(RESAMPLES))
    return np.array([self.score(self.each[drawn].sum(axis=0)) for drawn in draws])


def interval(resampled: Float[np.ndarray, " resamples"]) -> Interval:
  """Their middle 95%."""
  low, high = np.percentile(resampled, [2.5, 97.5])
  return float(low), float(high)
