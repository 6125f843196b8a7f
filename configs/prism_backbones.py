"""PRISM on Gemma-3-4B, Gemma-2-9B and Gemma-3-12B: Math, at ε = 6.

    dpgeo sweep --config=prism_backbones && dpgeo table

Sizes: paper, gpu and smoke. docs/tables.md describes them.
"""

from ml_collections import ConfigDict

from dpgeo.configs import _prism, _sizes
from dpgeo.sweeps import Row, Sweep

# Each backbone's label, its settings, and PRISM's published score.
_BACKBONES: dict[str, list[tuple[str, dict[str, str], dict[str, float]]]] = {
  "paper": [
    ("Gemma-3-4B", {"model.name": "google/gemma-3-4b-pt"}, {"Math": 0.590}),
    ("Gemma-2-9B", {"model.name": "google/gemma-2-9b"}, {"Math": 0.702}),
    ("Gemma-3-12B", {"model.name": "google/gemma-3-12b-pt"}, {"Math": 0.697}),
  ],
  "gpu": [
    ("GPT-2", {"model.name": "openai-community/gpt2"}, {}),
    ("SmolLM2-135M", {"model.name": "HuggingFaceTB/SmolLM2-135M"}, {}),
  ],
  "smoke": [("any", {}, {})],
}


def get_config(size: str = "paper") -> ConfigDict:
  _sizes.check(size)
  return _prism.config(size, "Math")


def sweep(size: str = "paper") -> Sweep:
  rows = [
    Row(
      {"Backbone": label, "Method": method},
      settings | _prism.METHODS[method],
      published if method == "PRISM" else {},
    )
    for label, settings, published in _BACKBONES[size]
    for method in _prism.IN_ABLATIONS
  ]
  chosen = rows[-1:] if size == "smoke" else rows
  return _prism.sweep("PRISM by backbone", size, chosen, ["Math"])
