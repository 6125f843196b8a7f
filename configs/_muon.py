"""What the two tables of DP-Muon (Kim and Fan, arXiv 2605.12994) share."""

import math
from collections.abc import Mapping

from ml_collections import ConfigDict

from dpgeo.configs import _sizes
from dpgeo.sweeps import Row, Sweep

_BLOCKS = 49  # Of GPT-2: four matrices in each layer, and the rest.

_NOTES = (
  "The published figures are for GPT-2 124M, and second-hand. They cannot be compared "
  "with ours digit by digit: their BLEU is not the usual multi-reference one, and "
  "their NLL appears to count prompts and padding.",
  "The paper's Muon runs appear to account 49 blocks as independently sampled. As the "
  "one release that they are, its stated ε ≈ 8 on E2E would be about 61.",
)


def sized(config: ConfigDict, size: str) -> ConfigDict:
  """`config`, which has the paper's size, at `size`."""
  if size == "cpu":
    _sizes.on_two_cores(config)
  if size == "smoke":
    _sizes.smoke(config)
  return config


def sweep(
  task: str, size: str, rate: float, published: Mapping[str, Mapping[str, float]]
) -> Sweep:
  """The four methods. Each search starts from about the step size of Adam's `rate`."""
  muon: dict[str, object] = {"optimizer.learning_rate": rate}
  form = "dpgeo's defaults: one global clip, and steps scaled to Adam's size"
  if size in ("paper", "smoke"):
    form = "the paper's form: a clip of 0.1 for each block, and M/max(1, ‖M‖)"
    muon = {
      "privacy.clipping": "per_matrix",
      "privacy.clip_norm": round(0.1 * math.sqrt(_BLOCKS), 6),
      "optimizer.newton_schulz.normalization": "capped",
      "optimizer.match_adam_rms": False,
      "optimizer.learning_rate": 10 * rate,
      "optimizer.adam_learning_rate": rate,
    }
  methods: dict[str, dict[str, object]] = {
    "DP-SGD": {"optimizer.name": "dp_sgd", "optimizer.learning_rate": 1.0},
    "DP-Adam": {"optimizer.name": "dp_adam", "optimizer.learning_rate": rate},
    "DP-Muon": {"optimizer.name": "dp_muon", **muon},
    "DP-MuonBC": {"optimizer.name": "dp_muon_bc", **muon},
  }
  shown = size in ("paper", "gpu")
  return Sweep(
    title=f"DP-Muon on {task}, {_sizes.NAMES[size]}",
    rows=[
      Row({"Method": name}, settings, published.get(name, {}) if shown else {})
      for name, settings in methods.items()
    ],
    seeds=_sizes.SEEDS[size],
    trials=_sizes.TRIALS[size],
    notes=[f"The Muon rows use {form}.", *(_NOTES if shown else ())],
  )
