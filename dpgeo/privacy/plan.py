"""The one description from which sampler, noise and accountant all derive."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import optax
from jaxtyping import UInt32

from dpgeo import checks
from dpgeo.privacy import accounting, strategies

_MAX_STEPS = 2**31 - 2  # The mechanism counts in int32.
_ACCOUNTANTS = (*accounting.ACCOUNTANTS, accounting.UNACCOUNTED)  # Stored by position.
# The fields that every stored plan has. One with bands has `bands` and `strategy` too.
FIELDS = (
  "num_examples",
  "lot_size",
  "steps",
  "noise_multiplier",
  "delta",
  "accountant",
)


@dataclasses.dataclass(frozen=True, init=False)
class PrivacyPlan:
  """`steps` Poisson batches of expected size `lot_size`, each summed and noised.

  >>> plan = PrivacyPlan.calibrate(
  ...   num_examples=9919, batch_size=64, steps=300, epsilon=3.0, delta=1e-5
  ... )
  >>> round(plan.noise_multiplier, 3), round(plan.epsilon(), 2)
  (0.641, 3.0)

  Attributes:
    num_examples: N, the number of training examples. Treated as public.
    lot_size: b, which may be given as `batch_size`. Each example joins each batch
      independently with probability b/N.
    steps: the number of batches.
    noise_multiplier: σ. The noise on a clipped sum has standard deviation
      σ·clip_norm. Zero means no privacy, and ε = ∞.
    delta: δ of the (ε, δ) guarantee. Choose it well below 1/N.
    accountant: "pld" (privacy loss distributions, tight) or "rdp" (Rényi, looser).
      Under "none" the plan claims no privacy, whatever its noise.
    bands: k. Above 1, later steps partly cancel each step's noise (DP-BandMF). Each
      example then belongs to one of k groups, and can join only every k-th batch, with
      probability kb/N. The optimizer's state grows by k − 1 copies of the parameters,
      and under PRISM by one more of the adapters.
    strategy: with bands, the first column of the matrix S by which the noise is S⁻¹Z.
      Its norm is at most one. Unless it is given, it is fitted to running sums.
  """

  num_examples: int
  lot_size: int
  steps: int
  noise_multiplier: float
  delta: float
  accountant: str = "pld"
  bands: int = 1
  strategy: tuple[float, ...] = ()

  def __init__(
    self,
    *,
    num_examples: int,
    batch_size: int | None = None,
    lot_size: int | None = None,
    steps: int,
    noise_multiplier: float,
    delta: float,
    accountant: str = "pld",
    bands: int = 1,
    strategy: Sequence[float] | None = (),
  ) -> None:
    if None not in (batch_size, lot_size) and batch_size != lot_size:
      raise checks.UsageError(
        f"batch_size={batch_size} and lot_size={lot_size} are two names for one "
        "setting. Give only one; dataclasses.replace takes lot_size."
      )
    name, size = ("batch_size", batch_size)
    if lot_size is not None:
      name, size = "lot_size", lot_size
    checked = {
      "num_examples": checks.integer("num_examples", num_examples),
      "lot_size": checks.integer(name, size),
      "steps": checks.integer("steps", steps),
      "noise_multiplier": checks.number(
        "noise_multiplier", noise_multiplier, 0, 2 * accounting.MAX_NOISE, ends="[]"
      ),
      "delta": checks.number(
        "delta", delta, 0, 1, advice="Choose it well below 1/num_examples."
      ),
      "accountant": accountant,
      "bands": checks.integer("bands", bands),
    }
    for field, value in checked.items():  # NumPy scalars become plain numbers.
      object.__setattr__(self, field, value)
    if self.accountant != accounting.UNACCOUNTED:
      checks.choice("accountant", self.accountant, accounting.ACCOUNTANTS)
    if self.lot_size > self.num_examples:
      raise checks.UsageError(
        f"{name}={self.lot_size} is larger than the data "
        f"(num_examples={self.num_examples}). Use at most {self.num_examples}."
      )
    if self.steps > _MAX_STEPS:
      raise checks.UsageError(f"steps={self.steps} is too many. Use ≤ {_MAX_STEPS}.")
    least_delta = 10 * accounting.pld_error(self.steps)
    if self.accountant == "pld" and self.delta < least_delta:
      raise checks.UsageError(
        f"delta={self.delta:g} is below what the pld accountant resolves over "
        f"{self.steps} steps. Use more than {least_delta:.2g}, or accountant='rdp'."
      )
    given = () if strategy is None else tuple(np.asarray(strategy, object).flat)
    object.__setattr__(self, "strategy", self._checked_strategy(given))

  def _checked_strategy(self, given: tuple[float, ...]) -> tuple[float, ...]:
    if self.bands == 1 and given in ((), (1,)):
      return ()
    # A report of a run's first steps has the strategy that was fitted to all of them.
    steps = strategies.MOST_BANDS if given else self.steps
    if self.bands > (most := most_bands(self.num_examples, self.lot_size, steps)):
      raise checks.UsageError(
        f"bands={self.bands} is too many. Each needs a step, and a group of at least a "
        f"batch of examples; {strategies.MOST_BANDS} is the limit. Use at most {most}."
      )
    if self.bands == 1:
      raise checks.UsageError("bands=1 is independent noise. Give it strategy=().")
    own = given or strategies.Workload(self.steps).best_strategy(self.bands)
    return strategies.checked(own, self.bands)

  @classmethod
  def calibrate(
    cls,
    *,
    num_examples: int,
    batch_size: int | None = None,
    lot_size: int | None = None,
    steps: int,
    epsilon: float,
    delta: float,
    accountant: str = "pld",
    bands: int = 1,
    momentum: float = 0.0,
    schedule: optax.ScalarOrSchedule | None = None,
    normalized: bool = False,
  ) -> Self:
    """The plan with the least noise that spends at most `epsilon` (inf: no noise).

    With `bands`, the noise is made to cancel best under the optimizer's `momentum` (for
    Adam, β₁) and learning-rate `schedule`. Set `normalized` for any optimizer but SGD.
    ε does not depend on those three.
    """
    epsilon = check_epsilon("epsilon", epsilon)
    checks.choice("accountant", accountant, accounting.ACCOUNTANTS)
    plan = cls(
      num_examples=num_examples,
      batch_size=batch_size,
      lot_size=lot_size,
      steps=steps,
      noise_multiplier=0.0,
      delta=delta,
      accountant=accountant,
      bands=bands,
    )
    if plan.bands > 1 and (momentum or schedule or normalized):
      summed = strategies.Workload(plan.steps, momentum, schedule, normalized)
      plan = dataclasses.replace(plan, strategy=summed.best_strategy(plan.bands))
    if math.isinf(epsilon):
      return plan
    sigma = accounting.noise_multiplier(epsilon, *plan.turns(), plan.delta, accountant)
    return dataclasses.replace(plan, noise_multiplier=sigma)

  @property
  def batch_size(self) -> int:
    """b, the expected batch size. It is `lot_size`."""
    return self.lot_size

  @property
  def sampling_rate(self) -> float:
    """q = b/N."""
    return self.lot_size / self.num_examples

  def epsilon(self, steps: int | None = None) -> float:
    """ε at `delta` after `steps` batches; by default, after all of them."""
    return accounting.epsilon(
      self.noise_multiplier, *self.turns(steps), self.delta, self.accountant
    )

  def turns(self, steps: int | None = None) -> tuple[float, int]:
    """The chance that an example joins a batch in its turn, and its most turns.

    The run is as private as that many Poisson-subsampled Gaussian steps at that rate.
    Without bands they are `sampling_rate` and `steps`.
    """
    steps = self.steps if steps is None else checks.integer("steps", steps, minimum=0)
    return self.bands * self.lot_size / self.num_examples, -(-steps // self.bands)


def most_bands(num_examples: int, lot_size: int, steps: int) -> int:
  """How many a plan can have."""
  return min(num_examples // lot_size, steps, strategies.MOST_BANDS)


def to_json(plan: PrivacyPlan) -> dict[str, Any]:
  """Its fields, as reports and checkpoints store them."""
  banded = {"bands": plan.bands, "strategy": list(plan.strategy)}
  return {name: getattr(plan, name) for name in FIELDS} | (
    banded if plan.strategy else {}
  )


def from_json(stored: Mapping[str, Any]) -> PrivacyPlan:
  """The inverse of `to_json`, for a mapping that has `FIELDS` and perhaps others."""
  bands, strategy = stored.get("bands", 1), stored.get("strategy", [])
  if not isinstance(strategy, list) or (bands != 1 and not strategy):
    raise checks.UsageError("Its strategy is damaged. Use the file that dpgeo wrote.")
  return PrivacyPlan(**{n: stored[n] for n in FIELDS}, bands=bands, strategy=strategy)


def scaled_down(plan: PrivacyPlan, factor: int) -> PrivacyPlan:
  """A cheap imitation of `plan`, which is not private (Sander et al. 2023, "TAN").

  It has the same steps and the same noise in each mean gradient, from smaller batches.
  """
  lot_size = max(1, round(plan.lot_size / factor))
  return dataclasses.replace(
    plan,
    lot_size=lot_size,
    noise_multiplier=plan.noise_multiplier * lot_size / plan.lot_size,
    accountant=accounting.UNACCOUNTED,
  )


def pack(plan: PrivacyPlan) -> UInt32[np.ndarray, "fields 2"]:
  """The bits of the plan's fields as float64, a row each: JAX holds these unrounded."""
  *fields, accountant = (getattr(plan, name) for name in FIELDS)
  values = np.array([*fields, _ACCOUNTANTS.index(accountant), *plan.strategy], "<f8")
  return values.view("<u4").reshape(-1, 2)


def unpack(bits: UInt32[np.ndarray, "fields 2"]) -> PrivacyPlan:
  """The inverse of `pack`."""
  values = np.ascontiguousarray(bits, "<u4").view("<f8").ravel().tolist()
  num_examples, lot_size, steps, sigma, delta, accountant, *strategy = values
  return PrivacyPlan(
    num_examples=int(num_examples),
    lot_size=int(lot_size),
    steps=int(steps),
    noise_multiplier=sigma,
    delta=delta,
    accountant=_ACCOUNTANTS[int(accountant)],
    bands=len(strategy) or 1,
    strategy=strategy,
  )


def default_delta(num_examples: int) -> float:
  """1e-5, or the largest power of ten that is at most 1/(10N), if that is smaller."""
  return min(1e-5, float(f"1e-{len(str(10 * num_examples - 1))}"))


def signal(plan: PrivacyPlan) -> float:
  """b·√steps/σ: the clip norm over the noise that is left in the whole run's mean.

  With bands, σ is that of independent noise with the same error in running sums.
  """
  sigma = plan.noise_multiplier
  if plan.bands > 1:
    sigma *= strategies.Workload(plan.steps).error(plan.strategy)
  return plan.lot_size * math.sqrt(plan.steps) / sigma if sigma else math.inf


def check_epsilon(name: str, value: object) -> float:
  """Returns a target ε, which may be infinite."""
  advice = "1 to 8 is usual; inf means no privacy."
  return checks.number(name, value, 0, ends="(]", advice=advice)


def check_plan(plan: object) -> None:
  """Refuses anything but a plan, such as a bare noise multiplier."""
  if not isinstance(plan, PrivacyPlan):
    raise checks.UsageError(
      f"plan must be a dpgeo.PrivacyPlan, not {type(plan).__name__}. Make one with "
      "PrivacyPlan.calibrate(num_examples=, batch_size=, steps=, epsilon=, delta=)."
    )
