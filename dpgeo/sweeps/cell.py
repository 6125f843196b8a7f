"""One row on one task: where its runs are, and how far they have come."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dpgeo import checks
from dpgeo.sweeps import tuning
from dpgeo.training import identity
from dpgeo.training.config import flatten
from dpgeo.training.folder import RunFolder

RATE = "optimizer.learning_rate"


@dataclasses.dataclass(frozen=True)
class Cell:
  """The runs under `folder`. All that it knows of them, it reads from there.

  Attributes:
    name: the folder's path within the sweep.
    settings: the whole config, flattened. Its rate is the first to be tried.
  """

  name: str
  folder: Path
  settings: dict[str, Any]
  seeds: Sequence[int]
  trials: int

  @property
  def test_settings(self) -> dict[str, Any]:
    """The config's `test` section."""
    own = {k: v for k, v in self.settings.items() if k.startswith("test.")}
    return {name.removeprefix("test."): value for name, value in own.items()}

  def run(self, rate: float | None, seed: int) -> RunFolder:
    """The folder of one run."""
    return RunFolder(self.folder / f"rate={rate or 'auto'}" / f"seed={seed}")

  def has_finished(self, run: RunFolder) -> bool:
    """Whether `run` is whole. One that this cell would not have made is refused."""
    if not run.results.exists():
      return False
    problems = ["it lacks config.json or release/privacy.json"]
    if run.finished():
      stored = flatten(run.stored_config())
      stored |= {name: self.settings[name] for name in (RATE, "seed")}
      problems = identity.changed_settings(stored, self.settings)
    if problems:
      raise checks.UsageError(
        f"{run.root} does not fit this sweep: {'; '.join(problems)}. Undo that, or "
        "move that one folder away to run it again. `dpgeo budget` needs both."
      )
    return True

  def search(self) -> tuple[tuning.Tried, float | None]:
    """The first seed's finished trials, and the next rate to try, if there is one."""
    tried: dict[float, float] = {}
    while self.trials > 1 and len(tried) < self.trials:
      rate = tuning.next_rate(tried) if tried else self.settings[RATE]
      run = self.run(rate, self.seeds[0])
      if run.diverged.exists():
        tried[rate] = math.inf
      elif self.has_finished(run):
        tried[rate] = run.stored_results()["eval_nll"]
      else:
        return tried, rate
    return tried, None

  def chosen_runs(self) -> list[tuple[float | None, int]]:
    """The rate and the seed of each run to report: none until the search has ended."""
    tried, pending = self.search()
    rate = tuning.best_rate(tried) if tried else self.settings[RATE]
    return [] if pending else [(rate, seed) for seed in self.seeds]
