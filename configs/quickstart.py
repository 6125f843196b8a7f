"""distilgpt2 learns to write synthetic clinic notes, with prism_muon at ε = 8.

    dpgeo train --config=quickstart --workdir=runs/quickstart

Only the model is downloaded. docs/results.md has the time and the NLL.
"""

import functools

from ml_collections import ConfigDict, FieldReference

from dpgeo.training import default_config


def get_config() -> ConfigDict:
  config = default_config()
  config.model.name = "distilbert/distilgpt2"
  config.lora.rank = 8
  config.data.task = "clinic"
  config.data.max_length = 46
  config.privacy.epsilon = 8.0
  config.privacy.lot_size = 32
  config.optimizer.name = "prism_muon"
  config.optimizer.learning_rate = _by_optimizer(config, 0.14, 1e-2)
  config.lora.start_scale = _by_optimizer(config, 0.1, 1.0)
  config.optimizer.schedule = "linear"
  config.train.steps = 16
  config.train.eval_every = 8
  config.train.checkpoint_every = 4
  return config


def _by_optimizer(config: ConfigDict, own: float, others: float) -> FieldReference:
  """A value for prism_muon, and one for any optimizer that a flag names instead."""

  def choose(name: FieldReference, _: float) -> float:
    return own if name.get() == "prism_muon" else others

  name = config.optimizer.get_ref("name")
  return FieldReference(own, op=functools.partial(choose, name))
