"""One row on one task: where its runs are, and how far they have come."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dpgeo.sweeps import tuning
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

  def run(self, rate: float | None, seed: int) -> RunFolder:
    """The folder of one run."""
    return RunFolder(self.folder / f"rate={rate or 'auto'}" / f"seed={seed}")

  def search(self) -> tuple[tuning.Tried, float | None]:
    """The first seed's finished trials, and the next rate to try, if there is one."""
    tried: dict[float, float] = {}
    while self.trials > 1 and len(tried) < self.trials:
      rate = tuning.next_rate(tried) if tried else self.settings[RATE]
      run = self.run(rate, self.seeds[0])
      if run.diverged.exists():
        tried[rate] = math.inf
      elif run.finished():
        tried[rate] = run.stored_results()["eval_nll"]
      else:
        return tried, rate
    return tried, None

  def chosen_runs(self) -> list[tuple[float | None, int]]:
    """The rate and the seed of each run to report: none until the search has ended."""
    tried, pending = self.search()
    rate = tuning.best_rate(tried) if tried else self.settings[RATE]
    return [] if pending else [(rate, seed) for seed in self.seeds]
