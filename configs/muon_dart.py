"""DP-Muon's table on DART: four methods on all weights of GPT-2 124M, at ε = 8.

    dpgeo sweep --config=muon_dart && dpgeo table

The recipe is that of Li et al. (2022). Sizes: paper, gpu and smoke; see docs/tables.md.
"""

from ml_collections import ConfigDict

from dpgeo.configs import _muon, _sizes, e2e
from dpgeo.sweeps import Sweep

_RATE = 5e-4
_PUBLISHED = {"DP-MuonBC": {"NLL": 0.4460, "BLEU": 7.50, "ROUGE-L": 34.42}}


def get_config(size: str = "paper") -> ConfigDict:
  _sizes.check(size)
  config = e2e.get_config()
  config.data.task = "dart"
  config.data.max_length = 120
  config.privacy.delta = 1e-5
  config.optimizer.learning_rate = _RATE
  config.train.steps = 918  # Fifteen epochs.
  config.train.eval_every = 102
  config.train.checkpoint_every = 102
  return _muon.sized(config, size)


def sweep(size: str = "paper") -> Sweep:
  return _muon.sweep("DART", size, _RATE, _PUBLISHED)
