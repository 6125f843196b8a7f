"""A text classifier on your own file at ε = 8. docs/classify.md is the guide.

    dpgeo train --config=classify --config.data.train=tickets.csv \\
      --config.data.labels=billing,shipping,other --workdir=run

δ, the batch size, the steps, the bands and the learning rates follow from the number of
records, and of stated labels.
"""

from ml_collections import ConfigDict

from dpgeo.configs import finetune


def get_config() -> ConfigDict:
  config = finetune.get_config()
  config.task = "classification"
  config.model.name = "sentence-transformers/all-MiniLM-L6-v2"
  config.lora.rank = 8
  config.data.max_eval_records = 2000
  config.privacy.clip_norm = 0.3
  config.privacy.bands = None
  config.optimizer.name = "dp_adam"
  return config
