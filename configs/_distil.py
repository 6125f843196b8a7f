"""Both papers' methods on all of E2E, at a size that two CPU cores can run."""

import dataclasses

from ml_collections import ConfigDict

from dpgeo.configs import e2e
from dpgeo.sweeps import Row, Sweep

# So short a run wants less than the usual momentum. Each gets prism_muon's default.
_B1, _MOMENTUM = {"optimizer.b1": 0.6}, {"optimizer.momentum": 0.6}

# Each method's rank, its optimizer, the rate from which its search starts, and its β.
_METHODS = {
  "DP-SGD": (0, "dp_sgd", 2.0, _MOMENTUM),
  "DP-Adam": (0, "dp_adam", 2e-3, _B1),
  "DP-Muon": (0, "dp_muon", 2e-3, _MOMENTUM),
  "DP-MuonBC": (0, "dp_muon_bc", 2e-3, _MOMENTUM),
  "DP-AdamW": (16, "dp_adamw", 5e-3, _B1),
  "PRISM": (16, "prism", 1e-2, _B1),
  "prism_muon": (16, "prism_muon", 0.1, {}),
}
_WITH_BANDS = ("DP-SGD", "DP-Adam", "DP-Muon", "PRISM", "prism_muon")

# Tuned rates, scaled by √(84 / 168) for the long runs: prism_muon's 0.058, and 0.031
# for DP-Muon with bands.
_LONG_RATE, _LONG_MUON_RATE = 0.041, 0.022
_RAISED_RATE = 0.093  # `_LONG_RATE`, raised as `defaults.for_bands` raises a default.


def config() -> ConfigDict:
  """Li et al.'s recipe on distilgpt2, for 0.51 of an epoch."""
  config = e2e.get_config()
  config.model.name = "distilbert/distilgpt2"
  config.lora.start_scale = None
  config.data.max_eval_records = 256
  config.privacy.batch_size = 256
  config.optimizer.schedule = "linear"
  config.train.steps = 84
  config.train.eval_every = 21
  config.train.checkpoint_every = 21
  return config


def sweep() -> Sweep:
  """Seven methods, each tuned on imitations of an eighth of the cost."""
  return Sweep(
    title="distilgpt2 on all of E2E, for half an epoch",
    rows=[Row({"Method": method}, _settings(method)) for method in _METHODS],
    trials=3,
    extra_trials=3,
    scale_down=8,
    notes=[
      "DP-SGD, DP-Adam, DP-Muon and DP-MuonBC train all the weights. The others train "
      "adapters of rank 16, from the spectral start. All have a momentum of 0.6."
    ],
  )


def long_config() -> ConfigDict:
  """The best of those methods with correlated noise, for 1.5 epochs."""
  longer = config()
  longer.update_from_flattened_dict(_banded("DP-Muon"))
  longer.optimizer.learning_rate = _LONG_MUON_RATE
  longer.privacy.batch_size = 384
  longer.train.steps = 168
  longer.train.eval_every = 28
  longer.train.checkpoint_every = 28
  return longer


def long_sweep() -> Sweep:
  """That run, and three of prism_muon, with no search for a rate."""

  def on_adapters(label: str, bands: int, rate: float) -> Row:
    own = _settings("prism_muon") | dict.fromkeys(_MOMENTUM)
    own |= {"privacy.bands": bands, "optimizer.learning_rate": rate}
    return Row({"Method": f"prism_muon {label}"}, own)

  return Sweep(
    title="distilgpt2 on all of E2E, for 1.5 epochs",
    rows=[
      Row({"Method": "DP-Muon long bands"}, {}),
      on_adapters("long", 1, _LONG_RATE),
      on_adapters("long bands", 16, _RAISED_RATE),
      on_adapters("long control", 1, _RAISED_RATE),
    ],
  )


def bands_sweep() -> Sweep:
  """Five of `sweep`'s rows again, with correlated noise and the same tuning."""
  return dataclasses.replace(
    sweep(),
    title="distilgpt2 on all of E2E, for half an epoch with correlated noise",
    rows=[Row({"Method": f"{name} bands"}, _banded(name)) for name in _WITH_BANDS],
    notes=[],
  )


def _banded(method: str) -> dict[str, object]:
  """Adapters get the bands that "auto" picks. Those of all weights take 2.3 GB."""
  own = _settings(method)
  return own | {"privacy.bands": 16 if own["lora.rank"] else 8}


def _settings(method: str) -> dict[str, object]:
  rank, name, rate, beta = _METHODS[method]
  own = {"lora.rank": rank, "optimizer.name": name, "optimizer.learning_rate": rate}
  return {**own, **beta}
