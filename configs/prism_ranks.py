"""PRISM at ranks 8, 16 and 32: Gemma-3-4B on GLUE8 and Math, at ε = 6.

    dpgeo sweep --config=prism_ranks && dpgeo table

Sizes: paper, gpu and smoke. docs/tables.md describes them.
"""

from ml_collections import ConfigDict

from dpgeo.configs import _prism, _sizes
from dpgeo.sweeps import Row, Sweep

_PUBLISHED = {
  8: {"GLUE8": 0.744, "Math": 0.565},
  16: {"GLUE8": 0.740, "Math": 0.590},
  32: {"GLUE8": 0.740, "Math": 0.566},
}


def get_config(size: str = "paper") -> ConfigDict:
  _sizes.check(size)
  return _prism.config(size)


def sweep(size: str = "paper") -> Sweep:
  rows = [
    Row(
      {"Rank": str(rank), "Method": method},
      {"lora.rank": rank, **_prism.METHODS[method]},
      published if method == "PRISM" else {},
    )
    for rank, published in _PUBLISHED.items()
    for method in _prism.IN_ABLATIONS
  ]
  return _prism.sweep("PRISM by rank", size, rows[-1:] if size == "smoke" else rows)
