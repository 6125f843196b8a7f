"""distilgpt2 learns to write synthetic clinic notes, with prism_muon at ε = 8.

    dpgeo train --config=quickstart --workdir=runs/quickstart

Only the model is downloaded. docs/results.md has the time and the NLL.
"""

from ml_collections import ConfigDict

from dpgeo.training import default_config


def get_config() -> ConfigDict:
  config = default_config()
  config.model.name = "distilbert/distilgpt2"
  config.lora.rank = 8
  config.lora.start_scale = None
  config.data.task = "clinic"
  config.data.max_length = 46
  config.privacy.epsilon = 8.0
  config.privacy.lot_size = 32
  config.optimizer.name = "prism_muon"
  config.optimizer.learning_rate = None  # It follows from the plan and the weights.
  config.optimizer.schedule = "linear"
  config.train.steps = 16
  config.train.eval_every = 8
  config.train.checkpoint_every = 4
  return config
