"""Runs the `finetune` config, untouched, on files of several sizes.

    python benchmarks/finetune_defaults.py MODEL SIZE [SIZE ...]

The records are the 10,000 synthetic clinic notes, repeated as often as need be. The 64
held-out ones are not among them.
"""

import csv
import itertools
import sys
import tempfile
from pathlib import Path

from dpgeo import training
from dpgeo.configs import finetune
from dpgeo.data import clinic


def write(path: Path, split: str, count: int) -> str:
  with path.open("w", encoding="utf-8", newline="") as file:
    rows = itertools.islice(itertools.cycle(clinic.load(split).rows), count)
    csv.writer(file).writerows(itertools.chain([("prompt", "completion")], rows))
  return str(path)


def main(model: str, *sizes: str) -> None:
  for size in map(int, sizes):
    with tempfile.TemporaryDirectory() as folder:
      config = finetune.get_config()
      config.model.name = model
      config.data.train = write(Path(folder, "train.csv"), "train", size)
      config.data.eval = write(Path(folder, "eval.csv"), "eval", 64)
      results = training.train(config, Path(folder, "run"))
    before, after = results["eval_nll_before"], results["eval_nll"]
    print(f"{size:9,} records  {results['steps']:5} steps  {before:.3f} → {after:.3f}")


if __name__ == "__main__":
  main(*sys.argv[1:])
