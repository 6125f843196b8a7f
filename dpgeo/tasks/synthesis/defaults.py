"""A generator's batch and steps. docs/synthesize.md has the measurements."""

import math

from dpgeo import on_cpu
from dpgeo.data import buckets
from dpgeo.privacy.plan import default_delta
from dpgeo.settings import defaults
from dpgeo.settings.schema import Settings

SHORTEST_BUCKET = 16  # Queries, titles and messages are often a sentence long.
_EPOCHS, _BATCH_PER_ROOT = 2, 3
_LARGEST_BATCH, _FEWEST_STEPS, _MOST_STEPS = 2048, 40, 1000


def resolve(settings: Settings, num_examples: int) -> Settings:
  """As for any language model, but with fewer epochs. The rate is left to the plan."""
  privacy, n = settings.privacy, num_examples
  usual = min(n, _LARGEST_BATCH, round(_BATCH_PER_ROOT * math.sqrt(n)))
  steps = round(_EPOCHS * n / (privacy.lot_size or usual))
  steps = settings.train.steps or min(_MOST_STEPS, max(_FEWEST_STEPS, steps))
  count = buckets.MANY if on_cpu.is_backend() else buckets.FEW
  own = {"train.steps": steps, "train.buckets": settings.train.buckets or count}
  batch = privacy.lot_size or max(usual, defaults.worthwhile(n, privacy.epsilon))
  delta = default_delta(n) if privacy.delta is None else privacy.delta
  return settings.replace(own | {"privacy.lot_size": batch, "privacy.delta": delta})
