"""distilgpt2 learns to write synthetic clinic notes, with PRISM at ε = 8.

    dpgeo train --config=quickstart --workdir=runs/quickstart

Only the model is downloaded. docs/results.md has the time and the NLL.
"""

from ml_collections import ConfigDict

from dpgeo.training import default_config


def get_config() -> ConfigDict:
  config = default_config()
  config.model.name = "distilbert/distilgpt2"
  config.lora.rank = 8
  config.data.task = "clinic"
  config.data.max_length = 46
  config.privacy.epsilon = 8.0
  config.privacy.lot_size = 32
  config.optimizer.name = "prism"
  config.optimizer.learning_rate = 1e-2  # So few steps need a high rate.
  config.optimizer.schedule = "linear"
  config.train.steps = 16
  config.train.eval_every = 8
  config.train.checkpoint_every = 4
  return config
