"""DP-Muon's table on E2E: four methods on all weights of GPT-2 124M, at ε = 8.

    dpgeo sweep --config=muon_e2e && dpgeo table

Sizes: paper, gpu, distil, best, bands, cpu and smoke. docs/tables.md describes them.
"""

from ml_collections import ConfigDict

from dpgeo.configs import _distil, _muon, _sizes, e2e
from dpgeo.sweeps import Sweep

_PUBLISHED = {
  "DP-Adam": {"NLL": 0.4961, "BLEU": 18.49},
  "DP-Muon": {"NLL": 0.4553, "BLEU": 32.91},
  "DP-MuonBC": {"NLL": 0.4490, "BLEU": 34.92},
}


def get_config(size: str = "paper") -> ConfigDict:
  _sizes.check(size, "distil", "best", "bands", "cpu")
  if size in ("distil", "bands"):
    return _distil.config()
  if size == "best":
    return _distil.long_config()
  return _muon.sized(e2e.get_config(), size)


def sweep(size: str = "paper") -> Sweep:
  if size == "distil":
    return _distil.sweep()
  if size == "best":
    return _distil.long_sweep()
  if size == "bands":
    return _distil.bands_sweep()
  return _muon.sweep("E2E", size, e2e.get_config().optimizer.learning_rate, _PUBLISHED)
