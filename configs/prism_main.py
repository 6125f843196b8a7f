"""PRISM's main table: LoRA on Gemma-3-4B, for GLUE8 and Math, at ε = 6, 3 and none.

    dpgeo sweep --config=prism_main && dpgeo table

Sizes: paper, gpu, cpu (the same methods, on E2E) and smoke; see docs/tables.md.
"""

import itertools
import math

from ml_collections import ConfigDict

from dpgeo.configs import _prism, _sizes, e2e
from dpgeo.sweeps import Row, Sweep

_PRIVACY = {
  "ε = 6": {"privacy.epsilon": 6.0},
  "ε = 3": {"privacy.epsilon": 3.0},
  "none": {"privacy.epsilon": math.inf, "privacy.clip_norm": math.inf},
}
_PUBLISHED = {
  ("ε = 6", "PRISM"): {"GLUE8": 0.740, "Math": 0.590, "Average": 0.690},
  ("ε = 3", "PRISM"): {"GLUE8": 0.735, "Math": 0.571, "Average": 0.680},
  ("none", "PRISM"): {"Average": 0.737},
  ("ε = 6", "LoRA+"): {"Average": 0.674},
  ("none", "LoRA+"): {"Average": 0.769},
  ("ε = 3", "AdamW"): {"Average": 0.634},
}
# Where searches start. LoRA+ multiplies its rate by 16, and LAMB's is relative.
_CPU_RATE, _CPU_RATES = 1e-2, {"LoRA+": 1e-3, "LAMB": 3e-2}


def get_config(size: str = "paper") -> ConfigDict:
  _sizes.check(size, "cpu")
  if size != "cpu":
    return _prism.config(size)
  config = e2e.get_config()
  _sizes.on_two_cores(config)
  config.update_from_flattened_dict(_prism.METHODS["PRISM"])
  config.lora.rank = 8
  config.optimizer.learning_rate = _CPU_RATE
  return config


def sweep(size: str = "paper") -> Sweep:
  if size == "cpu":
    return _on_e2e()
  cases = list(itertools.product(_PRIVACY, _prism.METHODS))
  tasks = ["GLUE8", "Math"]
  if size == "smoke":  # Each method once. The smoke size of prism_ranks has GLUE8.
    cases, tasks = list(zip(itertools.cycle(_PRIVACY), _prism.METHODS)), ["Math"]
  rows = [
    Row(
      {"Privacy": privacy, "Method": method},
      _PRIVACY[privacy] | _prism.METHODS[method],
      _PUBLISHED.get((privacy, method), {}),
    )
    for privacy, method in cases
  ]
  return _prism.sweep("PRISM's main table", size, rows, tasks)


def _on_e2e() -> Sweep:
  rows = [
    Row(
      {"Method": name},
      settings | {"optimizer.learning_rate": _CPU_RATES.get(name, _CPU_RATE)},
    )
    for name, settings in _prism.METHODS.items()
  ]
  return Sweep(
    title=f"PRISM and its baselines on E2E, {_sizes.NAMES['cpu']}",
    rows=rows,
    seeds=_sizes.SEEDS["cpu"],
    trials=_sizes.TRIALS["cpu"],
  )
