"""Settings left unset follow from N, which is public, and from nothing else."""

import copy
import math

from ml_collections import ConfigDict

from dpgeo.training.config import lora_rank

_EPOCHS, _FEWEST_STEPS, _MOST_STEPS = 5, 20, 1000
_SMALLEST_LOT, _LARGEST_LOT = 64, 2048


def resolve(config: ConfigDict, num_examples: int) -> ConfigDict:
  """A copy of `config` with its δ, lot size, steps and learning rate filled in."""
  config, n = copy.deepcopy(config), num_examples
  privacy, train = config.privacy, config.train
  if privacy.delta is None:
    privacy.delta = min(1e-5, float(f"1e-{len(str(10 * n - 1))}"))  # At most 1/(10N).
  if privacy.lot_size is None:
    privacy.lot_size = min(n, _LARGEST_LOT, max(_SMALLEST_LOT, round(2 * math.sqrt(n))))
  if train.steps is None:
    steps = round(_EPOCHS * n / privacy.lot_size)
    train.steps = min(_MOST_STEPS, max(_FEWEST_STEPS, steps))
  if config.optimizer.learning_rate is None:
    # Noise then moves the weights equally far however many steps there are.
    scale = 0.04 if lora_rank(config) else 0.004
    config.optimizer.learning_rate = scale / math.sqrt(max(train.steps, 16))
  return config
