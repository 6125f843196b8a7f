"""`privacy.bands`: how many to use, and what their noise is fitted to."""

import math
from collections.abc import Callable
from typing import Any

from dpgeo import hardware, processes
from dpgeo.privacy import strategies
from dpgeo.privacy.plan import PrivacyPlan, most_bands
from dpgeo.settings import recipe
from dpgeo.settings.schema import Optimizer, Settings

AUTO = "auto"
_TRIED = (1, 2, 4, 8, 16, 32)
_SHARE_OF_MEMORY = 0.125
_NOTABLE = 1.05  # A ratio of errors that is worth more bands.


def calibrated(resolved: Settings, num_examples: int, bands: int) -> PrivacyPlan:
  """The plan that spends `privacy.epsilon`, with bands that suit the optimizer."""
  settings: Any = resolved  # None of these is unset any more.
  return PrivacyPlan.calibrate(
    num_examples=num_examples,
    lot_size=settings.privacy.lot_size,
    steps=settings.train.steps,
    epsilon=settings.privacy.epsilon,
    delta=settings.privacy.delta,
    accountant=settings.privacy.accountant,
    bands=bands,
    **(_summed(settings) if bands > 1 else {}),
  )


def chosen(
  resolved: Settings, num_examples: int, trained_bytes: Callable[[], int]
) -> int:
  """`privacy.bands`. "auto" is the fewest that fit, and come near the least error.

  `trained_bytes` gives the size of the trained weights on one device.
  """
  settings: Any = resolved
  if settings.privacy.bands != AUTO:
    return settings.privacy.bands or 1
  if math.isinf(settings.privacy.epsilon):
    return 1
  room = _SHARE_OF_MEMORY * processes.least(hardware.capacity() or math.inf)
  possible = most_bands(num_examples, settings.privacy.lot_size, settings.train.steps)
  most = max(1, int(min(possible, 1 + room / trained_bytes())))
  workload = strategies.Workload(settings.train.steps, **_summed(settings))

  def error(bands: int) -> float:
    plan = calibrated(settings, num_examples, bands)
    return plan.noise_multiplier * workload.error(plan.strategy)

  errors = {k: error(k) for k in {min(k, most) for k in _TRIED}}
  return min(k for k in errors if errors[k] <= _NOTABLE * min(errors.values()))


def momentum(own: Optimizer, names: tuple[str, ...] = ("momentum", "b1")) -> float:
  """The optimizer's option of one of these names, as set or by default; or zero."""
  method, values = own.method, {**own.declared, **own.options}
  for name in filter(method.options.__contains__, names):
    value = method.default(name) if values.get(name) is None else values[name]
    return value if isinstance(value, float) else 0.0
  return 0.0


def _summed(settings: Any) -> dict[str, Any]:
  own = settings.optimizer
  shape = recipe.schedule_of(own.schedule, own.warmup_steps, settings.train.steps)
  return {
    "momentum": momentum(own),
    "schedule": shape,
    "normalized": own.method.normalized,
  }
