"""From scores to a lower bound on ε, through jax-privacy's auditor.

Both bounds hold for any mechanism: neither assumes that the scores are Gaussian.
"""

import importlib
from types import ModuleType

import numpy as np
from jaxtyping import Float

from dpgeo import checks

# The shares of the canaries, from the top score down, that one run's attack accuses.
_GUESSES = (0.02, 0.1, 0.4)


def check(confidence: float) -> None:
  """Refuses an audit that could not end, before it starts."""
  checks.number("confidence", confidence, 0.5, 1, advice="0.95 is usual.")
  _library()


def from_many_runs(
  included: Float[np.ndarray, " runs"],
  excluded: Float[np.ndarray, " runs"],
  delta: float,
  confidence: float,
) -> float:
  """By Clopper–Pearson. A fifth of the runs choose the threshold, and do not count."""
  library = _library()
  return float(
    library.CanaryScoreAuditor(included, excluded).epsilon_clopper_pearson(
      1 - confidence, delta, threshold_strategy=library.Split(0.2, seed=0)
    )
  )


def from_one_run(
  included: Float[np.ndarray, " some"],
  excluded: Float[np.ndarray, " others"],
  delta: float,
  confidence: float,
) -> float:
  """By Steinke, Nasr and Jagielski's test, for canaries that fair coins chose.

  The thresholds do not depend on the coins, and share the chance of an error.
  """
  library, scores = _library(), np.concatenate([included, excluded])
  auditor = library.CanaryScoreAuditor(included, excluded)
  return max(
    float(
      auditor.epsilon_one_run(
        (1 - confidence) / len(_GUESSES),
        delta,
        threshold_strategy=library.Explicit(np.quantile(scores, 1 - share)),
      )
    )
    for share in _GUESSES
  )


def _library() -> ModuleType:
  try:
    return importlib.import_module("jax_privacy.auditing")
  except ModuleNotFoundError as error:
    raise checks.UsageError(
      f'An audit needs {error.name}. In a clone, run pip install ".[audit]".'
    ) from None
