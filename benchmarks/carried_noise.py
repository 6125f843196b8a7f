"""Ways to carry banded noise along as PRISM's frame moves, on methods.py's small model.

    python benchmarks/carried_noise.py MODEL DATA_DIR

The mechanism projects its past noise on each new tangent space. "kept" leaves that
noise's coordinates as they are, and "turned" rotates them to fit the new bases best.
Each row has the plan of `finetune` for 2,000 texts, five rates and five seeds.
"""

import argparse
import tempfile
import warnings
from unittest import mock

import jax
import methods

from dpgeo import checks
from dpgeo.geometry.fixed_rank import Pair
from dpgeo.geometry.linalg import dot, polar
from dpgeo.privacy.bands import CARRIERS
from dpgeo.transforms.adapters import get_pairs, map_adapters, set_pairs
from dpgeo.transforms.prism import tangent_coordinates
from dpgeo.trees import Tree

_FIRST_RATES = {"prism_muon": 0.2, "prism": 0.05}
_TRIALS = 5


def turned(old: list[Pair], new: list[Pair], noise: Tree) -> Tree:
  """X's columns follow Q_B, and Y's follow Q_A."""

  def rotations(before: Pair, after: Pair) -> Pair:
    return Pair(polar(dot(before.b.T, after.b)), polar(dot(before.a.T, after.a)))

  turns = map_adapters(rotations, old, new)
  return set_pairs(noise, jax.tree.map(dot, get_pairs(noise), turns))


def main() -> None:
  parser = argparse.ArgumentParser(usage=__doc__)
  parser.add_argument("model")
  parser.add_argument("data_dir")
  args, projected = parser.parse_args(), CARRIERS[tangent_coordinates]
  warnings.simplefilter("ignore", checks.Notice)
  ways = {
    "no bands": (1, None),
    "kept": (4, None),
    "turned": (4, projected._replace(carry=turned)),
    "projected": (4, projected),
  }
  with tempfile.TemporaryDirectory() as args.scratch:
    config, test = methods.on_e2e(args, 2000)
    for name, rate in _FIRST_RATES.items():
      row = methods.method(name, 0.6, "scaled spectral") | {methods.RATE: rate}
      for way, (bands, carrier) in ways.items():
        own = methods.overridden(
          config, row | {"lora.rank": 16, "privacy.bands": bands}
        )
        jax.clear_caches()  # A compiled step knows nothing of its carrier.
        with mock.patch.dict(CARRIERS, {tangent_coordinates: carrier}):
          runs = methods.Runs(own, test)
          runs.report(f"{name}, {way}", runs.tuned_rate(_TRIALS))


if __name__ == "__main__":
  main()
