"""Results on a benchmark, without their weights: small enough to keep in a repository.

Each run has a folder with config.json, privacy.json, results.json and outputs.txt. A
row's trials are in tuning.json. A sweep does not run again what it finds there.
"""

import dataclasses
import math
import re
from pathlib import Path
from typing import Any

from dpgeo import checks, files, hardware
from dpgeo.privacy import report
from dpgeo.sweeps import tuning
from dpgeo.sweeps.cell import RATE, Cell
from dpgeo.training import identity, testing
from dpgeo.training.config import flatten
from dpgeo.training.folder import RESULTS_FORMAT_VERSION, RunFolder

TUNING_FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Export:
  """One cell's place in a folder of results.

  Attributes:
    labels: those of its row.
  """

  root: Path
  cell: Cell
  labels: dict[str, str]

  def folder(self, seed: int) -> Path:
    """Named after the values of the row's labels, its task, and any seed but 0."""
    name = re.sub(r"[^,/]*=", "", self.cell.name).replace("/", ",")
    return self.root / (f"{name},seed={seed}" if seed else name)

  def has(self, seed: int) -> bool:
    """Whether that run is here. One that the cell would not have made is refused."""
    if not (folder := self.folder(seed)).joinpath("results.json").exists():
      return False
    stored = flatten(files.read_json(folder / "config.json"))
    self._check(stored, folder, "seed", *[RATE] * (self.cell.trials > 1))
    return True

  def trials(self) -> tuning.Tried:
    """The rates that have been tried, here or elsewhere."""
    if not (path := self.folder(0) / "tuning.json").exists():
      return {}
    stored = files.read_versioned(path, TUNING_FORMAT_VERSION)
    self._check(stored["settings"], path, RATE, cell=self.cell.for_trials)
    return {t["learning_rate"]: float(t["eval_nll"]) for t in stored["trials"]}

  def store_trials(self, tried: tuning.Tried) -> None:
    """Adds to tuning.json."""
    trials = [
      {"learning_rate": rate, "eval_nll": report.json_number(nll)}
      for rate, nll in sorted({**self.trials(), **tried}.items())
    ]
    stored = {
      "format_version": TUNING_FORMAT_VERSION,
      "trials": trials,
      "settings": self.cell.for_trials.settings,
    }
    if not self.cell.reuses_a_trial:
      stored["guarantee"] = report.guarantee(math.inf, 0, "record")
    self.folder(0).mkdir(parents=True, exist_ok=True)
    files.write_json(self.folder(0) / "tuning.json", stored)

  def store(self, run: RunFolder, seed: int) -> None:
    """Copies a scored run. results.json, which comes last, gains its scores."""
    (folder := self.folder(seed)).mkdir(parents=True, exist_ok=True)
    for path in (run.config, run.release / report.FILE):
      files.write_whole(folder / path.name, path.read_bytes())
    texts = testing.stored_texts(run, self.cell.test_settings)
    lines = (" ".join(text.split()) + "\n" for text in texts)
    files.write_whole(folder / "outputs.txt", "".join(lines))
    more = {
      "labels": self.labels,
      "hardware": hardware.describe(),
      "scores": testing.stored_scores(run, self.cell.test_settings),
    }
    files.write_json(folder / "results.json", run.stored_results() | more)

  def _check(
    self, stored: dict[str, Any], path: Path, *free: str, cell: Cell | None = None
  ) -> None:
    settings = (cell or self.cell).settings
    stored = stored | {name: settings[name] for name in free}
    if changes := identity.changed_settings(stored, settings):
      raise checks.UsageError(
        f"{path} does not fit this sweep: {'; '.join(changes)}. Undo that, or give "
        "another --export."
      )


@dataclasses.dataclass(frozen=True)
class Result:
  """The files of one exported run."""

  config: dict[str, Any]
  privacy: dict[str, Any]
  results: dict[str, Any]


def read_results(root: Path) -> list[Result]:
  """Every run in `root`, by name. One that is there under two names counts once."""
  found: list[Result] = []
  for path in sorted(root.glob("*/results.json")):
    if "scores" in (results := files.read_versioned(path, RESULTS_FORMAT_VERSION)):
      privacy = files.read_versioned(path.with_name(report.FILE), report.FORMAT_VERSION)
      result = Result(files.read_json(path.with_name("config.json")), privacy, results)
      found += [result] * (result not in found)
  return found
