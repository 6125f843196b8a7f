"""Settings left unset follow from N, ε and the pretrained weights, which are public.

docs/choosing.md has the measurements behind the constants.
"""

import math
from collections.abc import Callable, Sequence

from dpgeo import on_cpu
from dpgeo.data import buckets
from dpgeo.privacy import levels
from dpgeo.privacy.plan import PrivacyPlan, default_delta, scaled_down
from dpgeo.privacy.queries import Query, making_room
from dpgeo.settings import bands
from dpgeo.settings.schema import Settings

_EPOCHS, _FEWEST_STEPS, _MOST_STEPS = 5, 10, 1000
_LARGEST_BATCH = 2048


def resolve(settings: Settings, num_examples: int) -> Settings:
  """`settings` with what is unset filled in, but for a rate that needs the weights."""
  privacy, method, n = settings.privacy, settings.optimizer.method, num_examples
  usual = min(n, _LARGEST_BATCH, round(_EPOCHS * math.sqrt(n)))
  steps = round(_EPOCHS * n / (privacy.lot_size or usual))
  steps = settings.train.steps or min(_MOST_STEPS, max(_FEWEST_STEPS, steps))
  batch = privacy.lot_size or max(usual, worthwhile(n, privacy.epsilon))
  pays = more_buckets_pay(batch / privacy.scale_down, steps)
  rate = method.rate(steps, bool(settings.rank)) if method.rate else None
  return settings.replace(
    {
      "privacy.delta": default_delta(n) if privacy.delta is None else privacy.delta,
      "privacy.lot_size": batch,
      "train.steps": steps,
      "train.buckets": settings.train.buckets
      or (buckets.MANY if pays else buckets.FEW),
      "lora.start_scale": settings.lora.start_scale or method.start_scale,
      "optimizer.learning_rate": settings.optimizer.learning_rate or rate,
    }
  )


def more_buckets_pay(
  drawn: float, steps: int, *, large_batch: int = 256, long_run: int = 10_000
) -> bool:
  """On a CPU they do, from so many records in a batch and in a run."""
  return on_cpu.is_backend() and drawn >= large_batch and drawn * steps >= long_run


def worthwhile(num_examples: int, epsilon: float) -> int:
  """The smallest default batch.

  More epochs of a small file are cheap, and help until σ, which grows with the batch
  and with 1/ε, is well above one.
  """
  return min(num_examples // 2, round(20 * min(epsilon, 8)))


def planned(
  given: Settings,
  num_examples: int,
  trained_bytes: Callable[[], int],
  queries: Sequence[Query] = (),
) -> tuple[Settings, PrivacyPlan]:
  """`resolve` and `make_plan`, with a default rate that suits the plan's bands."""
  resolved = resolve(given, num_examples)
  settings, plan = make_plan(resolved, num_examples, trained_bytes, queries)
  if (rate := settings.optimizer.learning_rate) and not given.optimizer.learning_rate:
    rate = for_bands(rate, plan, settings)
  return settings.replace({"optimizer.learning_rate": rate}), plan


def make_plan(
  resolved: Settings,
  num_examples: int,
  trained_bytes: Callable[[], int],
  queries: Sequence[Query] = (),
) -> tuple[Settings, PrivacyPlan]:
  """The settings with their number of bands, and the plan or its imitation.

  The plan spends `privacy.epsilon`, together with any `queries`.
  """
  count = bands.chosen(resolved, num_examples, trained_bytes)
  plan = bands.calibrated(resolved, num_examples, count)
  plan = making_room(plan, resolved.privacy.epsilon, queries)
  if (factor := resolved.privacy.scale_down) > 1:
    plan = scaled_down(plan, factor)
  return resolved.replace({"privacy.bands": count}), plan


def for_bands(
  rate: float, plan: PrivacyPlan, resolved: Settings, *, adam: bool = False
) -> float:
  """A default rate of the optimizer or of Adam, under the plan's bands.

  They add more noise to each step, which shortens it. At this rate the signal moves the
  weights as fast as under independent noise. A higher one can make a run diverge.
  """
  if plan.bands == 1 or not plan.noise_multiplier:
    return rate
  momentum = 0.0 if adam else bands.momentum(resolved.optimizer, ("momentum",))
  usual = bands.calibrated(resolved, plan.num_examples, 1)
  factor = levels.in_mean(plan, momentum) / levels.in_mean(usual, momentum)
  return float(f"{factor * rate:.2g}")  # The same on a machine that rounds otherwise.
