"""Every optimizer on Banking77, with equal tuning and three seeds.

    python benchmarks/classifier_methods.py DATA_DIR --export=FOLDER [--only ROW ...]

A row is `classify` with another optimizer, for two epochs. Its rate comes from cheap
trials, which are not private, scored on a tenth of the training file. Its runs then
train on all of that file. Whatever is in --export is not run again, and the last output
is the table of what is there.
"""

import argparse
import csv
import dataclasses
import math
import statistics
import tempfile
from pathlib import Path
from typing import Any

import classifiers

from dpgeo import files, training
from dpgeo.optimizers import METHODS
from dpgeo.settings.config import assign, read
from dpgeo.sweeps import tuning
from dpgeo.sweeps.cell import RATE
from dpgeo.tasks.classification.texts import Columns, Source
from dpgeo.training.loop import Diverged

_TRIALS, _EXTRA_TRIALS, _SCALE_DOWN, _SEEDS = 3, 3, 8, range(3)
_PLAN = {"train.steps": 40, "privacy.lot_size": 500, "privacy.bands": 1}
ROWS: dict[str, dict[str, Any]] = {
  **{name: {"optimizer.name": name} for name in sorted(METHODS)},
  **{
    f"{name},all-weights": {"optimizer.name": name, "lora.rank": 0}
    for name in ("dp_adam", "dp_muon", "dp_muon_bc")
  },
}
ROWS["dp_sgd"][RATE] = 0.1  # Its search begins here, as it has no default.
ROWS |= {
  f"{name},bands": ROWS[name] | {"privacy.bands": "auto"}
  for name in ("dp_sgd", "dp_adam", "dp_muon", "prism", "prism_muon")
}


@dataclasses.dataclass(frozen=True)
class Cell:
  """One row at one ε."""

  args: argparse.Namespace
  row: str
  epsilon: float

  @property
  def folder(self) -> Path:
    """With trials.json, and a folder for each seed."""
    return self.args.export / f"{self.row},epsilon={self.epsilon:g}"

  def configured(self, settings: dict[str, Any]) -> tuple[Any, str]:
    """The config, and the test file."""
    config, test = classifiers.configured(self.args, self.epsilon)
    for name, value in (_PLAN | ROWS[self.row] | settings).items():
      assign(config, name, value)
    return config, test

  def trial(self, rate: float | None, split: dict[str, str]) -> tuple[float, float]:
    """The rate, which by default is the row's own, and its validation NLL."""
    cheap = {"privacy.scale_down": _SCALE_DOWN, "train.eval_every": 0}
    config, _ = self.configured(split | cheap | ({RATE: rate} if rate else {}))
    with tempfile.TemporaryDirectory() as run:
      try:
        results = training.train(config, run)
      except Diverged:
        if not rate:
          raise
        return rate, math.inf
    return results["learning_rate"], results["eval_nll"]

  def tuned_rate(self, split: dict[str, str]) -> float:
    """By the rule of `dpgeo sweep`."""
    path = self.folder / "trials.json"
    stored = files.read_json(path) if path.exists() else {}
    tried = {float(rate): float(nll) for rate, nll in stored.items()}
    while tuning.goes_on(tried, _TRIALS, _EXTRA_TRIALS):
      rate, nll = self.trial(tuning.next_rate(tried) if tried else None, split)
      tried[rate] = nll
      self.folder.mkdir(parents=True, exist_ok=True)
      files.write_json(path, {str(rate): tried[rate] for rate in sorted(tried)})
    return tuning.interpolated(tried)

  def finish(self, split: dict[str, str]) -> None:
    """Runs what is missing."""
    settings = {RATE: self.tuned_rate(split), "data.eval_share": 0.0}
    for seed in _SEEDS:
      if not ((export := self.folder / f"seed={seed}") / "results.json").exists():
        config, test = self.configured(settings | {"seed": seed})
        with tempfile.TemporaryDirectory() as scratch:
          classifiers.trained(config, test, Path(scratch, "run"), export)

  def accuracy(self) -> str:
    """The mean and the standard deviation over the seeds, once all have ended."""
    paths = sorted(self.folder.glob("seed=*/results.json"))
    if len(paths) < len(_SEEDS):
      return ""
    found = [100 * files.read_json(path)["test"]["accuracy"] for path in paths]
    return f"{statistics.mean(found):.1f} ± {statistics.stdev(found):.1f}"


def split_for_tuning(args: argparse.Namespace, scratch: Path) -> dict[str, str]:
  """Writes every tenth training record to one file, and the others to another."""
  data = read(classifiers.configured(args, math.inf)[0]).data
  layout = Columns.named(data.text, data.label).template
  rows, paths = Source.named(data).read(data.train, layout).rows, {}
  for field, held_out in (("data.train", False), ("data.eval", True)):
    paths[field] = str(path := scratch / f"{field}.csv")
    with path.open("w", encoding="utf-8", newline="") as file:
      own = (row for i, row in enumerate(rows) if (i % 10 == 0) == held_out)
      csv.writer(file).writerows([(data.text, data.label), *own])
  return paths


def main() -> None:
  parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
  )
  parser.add_argument("data_dir", type=Path)
  parser.add_argument("--epsilon", type=float, nargs="+", default=[1.0, 8.0])
  parser.add_argument("--only", nargs="*", choices=ROWS, default=list(ROWS))
  parser.add_argument("--export", type=Path, default=Path("runs/classifier-methods"))
  parser.set_defaults(set="banking77", model=None)
  args = parser.parse_args()
  with tempfile.TemporaryDirectory() as scratch:
    split = split_for_tuning(args, Path(scratch))
    for row in args.only:
      for epsilon in args.epsilon:
        Cell(args, row, epsilon).finish(split)

  print("| Optimizer |", *(f"ε = {epsilon:g} |" for epsilon in args.epsilon))
  print("|---" * (1 + len(args.epsilon)) + "|")
  for row in ROWS:
    if any(cells := [Cell(args, row, e).accuracy() for e in args.epsilon]):
      print(f"| `{row}` |", *(f"{cell} |" for cell in cells))


if __name__ == "__main__":
  main()
