"""Compares methods at one ε with equal tuning, and the `finetune` defaults with none.

    python benchmarks/methods.py quickstart
    python benchmarks/methods.py small MODEL DATA_DIR
    python benchmarks/methods.py defaults MODEL DATA_DIR

MODEL is from small_model.py, and learns to write E2E's texts. `--only=TEXT` picks rows.
Runs take the trainer's own step. A seed fixes the lots and the noise, which a real run
must never do, so that rows can be compared seed by seed.
"""

import argparse
import copy
import csv
import dataclasses
import functools
import statistics
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
from ml_collections import ConfigDict

from dpgeo import checks
from dpgeo.configs import finetune, quickstart
from dpgeo.data import benchmarks, clinic
from dpgeo.data.examples import Examples
from dpgeo.data.templates import Template
from dpgeo.evaluation.nll import held_out_nll
from dpgeo.privacy.sampler import whole_lots
from dpgeo.settings.config import assign, read
from dpgeo.sweeps import tuning
from dpgeo.tasks.language import build
from dpgeo.tasks.language.job import Job
from dpgeo.tasks.language.step import initial_state, make_step

SEEDS, TUNING_SEED = range(1, 6), 0
RATE = "optimizer.learning_rate"


def method(name: str, beta: float, start: str = "", **options: object) -> dict:
  """The settings of a row. Without a start, all weights are trained."""
  settings = {"name": name, "b1": beta, "momentum": beta, **options}
  return {
    **{f"optimizer.{k}": v for k, v in settings.items()},
    "lora.rank": 8 if start else 0,
    "lora.start": start.removeprefix("scaled ") or "zero",
    "lora.start_scale": 0.1 if start.startswith("scaled") else 1.0,
    "privacy.clipping": "global",
  }


MUON = functools.partial(method, "prism_muon", 0.6, "scaled spectral")
# For each row, its settings and the rates at which the searches of `quickstart` and of
# `small` begin.
ROWS: dict[str, tuple[dict, float | None, float]] = {
  "prism_muon, scaled start": (MUON(), 0.14, 0.2),
  "prism, 0.9": (method("prism", 0.9, "spectral"), 0.03, 0.03),
  "prism, 0.6": (method("prism", 0.6, "spectral"), 0.025, 0.03),
  "dp_adamw, 0.6, spectral start": (method("dp_adamw", 0.6, "spectral"), 0.009, 0.02),
  "dp_adamw, 0.6, zero start": (method("dp_adamw", 0.6, "zero"), None, 0.05),
  "dp_adamw, 0.9, zero start": (method("dp_adamw", 0.9, "zero"), None, 0.04),
  "prism, scaled start": (method("prism", 0.6, "scaled spectral"), None, 0.05),
  "prism_muon, spectral start": (method("prism_muon", 0.6, "spectral"), None, 0.15),
  "prism_muon, random start": (method("prism_muon", 0.6, "random"), None, 0.2),
  "with bias correction": (MUON(bias_correction=True), None, 0.2),
  "with automatic clipping": (MUON() | {"privacy.clipping": "automatic"}, None, 0.2),
  "with averaging": (MUON(schedule="constant", average_decay=0.7), None, 0.13),
  "with DiSK": (MUON(disk=True), None, 0.2),
  "all weights, dp_adam, 0.9": (method("dp_adam", 0.9), None, 0.012),
  "all weights, dp_adam, 0.6": (method("dp_adam", 0.6), None, 0.012),
  "all weights, dp_muon, 0.6": (method("dp_muon", 0.6), None, 0.015),
}


@dataclasses.dataclass
class Runs:
  """One config's runs, which share their model and their compiled step."""

  config: ConfigDict
  test: Examples

  def __post_init__(self) -> None:
    job = Job.prepare(read(self.config), None, 0)
    self.model = build.model(job.settings, None).model
    self.job = job.with_rate_for(self.model)

  def nll(self, rate: float, seed: int, split: str) -> float:
    job, key = self.job, jax.random.key(seed)
    keyed = dataclasses.replace(job.recipe, options=(*job.recipe.options, ("key", key)))
    state, base = initial_state(self.model, keyed(rate))
    state = jax.tree.map(jax.numpy.copy, state)  # The step uses up its state.
    step = make_step(job.recipe, job.microbatches(state, base))
    for lot in whole_lots(job.plan, job.members, key, 0):
      state, _ = step(state, base, *job.units.batch(*lot), rate)
    records = job.held_out
    assert records is not None
    if split == "test":
      records = job.outline.corpus(self.test, records.max_length, "completion", split)
    return held_out_nll(base.merge(*state.trained()), records, 16)

  def tuned_rate(self, trials: int) -> float:
    """A step of 1.5 either way from the first rate, onward while that helps."""
    rate = self.job.rate
    tried: dict[float, float] = {}
    while len(tried) < trials:
      tried[rate] = self.nll(rate, TUNING_SEED, "validation")
      best = tuning.best_rate(tried)
      rate = float(f"{best * 1.5 if best == max(tried) else best / 1.5:.2g}")
      if tuning.is_bracketed(tried):
        rate = tuning.next_rate(tried)
    print("  tried", {r: round(x, 3) for r, x in sorted(tried.items())}, flush=True)
    return tuning.best_rate(tried)

  def report(self, name: str, rate: float) -> None:
    found, plan = [self.nll(rate, seed, "test") for seed in SEEDS], self.job.plan
    print(
      f"{name}: {plan.steps} lots of {plan.lot_size}, rate {rate:.2g}, test NLL "
      f"{statistics.mean(found):.3f} ± {statistics.stdev(found):.3f}",
      [round(x, 3) for x in found],
      flush=True,
    )


def overridden(config: ConfigDict, settings: dict) -> ConfigDict:
  config = copy.deepcopy(config)
  for name, value in settings.items():
    assign(config, name, value)
  return config


def on_e2e(args: argparse.Namespace, size: int) -> tuple[ConfigDict, Examples]:
  """`finetune` on so many texts, each cut to 48 tokens; and the test texts."""
  splits, config = benchmarks.load("e2e", args.data_dir), finetune.get_config()
  config.model.name, config.data.max_length = args.model, 48
  config.data.completion, config.train.microbatch_size = "ref", 16
  for field, examples in (("train", splits.train.spread(size)), ("eval", splits.eval)):
    config.data[field] = str(path := Path(args.scratch, f"{field}.csv"))
    with path.open("w", encoding="utf-8", newline="") as file:
      csv.writer(file).writerows([("mr", "ref"), *examples.rows])
  test = benchmarks.tests("e2e", args.data_dir)["E2E"].spread(512)
  template = Template.from_settings("", "ref", "")
  assert template is not None
  return config, Examples("test", template, [r[1:] for r in test.rows], test.lines)


Cases = Iterator[tuple[str, ConfigDict, Examples, int]]  # The last is the trials.


def on_quickstart(args: argparse.Namespace) -> Cases:
  """Half of its held-out notes choose the rate, and the others are the test."""
  config, notes = quickstart.get_config(), clinic.load("eval")
  config.data.max_eval_records = 32
  validation = notes.spread(32).rows
  test = notes.select([i for i, row in enumerate(notes.rows) if row not in validation])
  for name, (settings, rate, _) in ROWS.items():
    if rate:
      yield name, overridden(config, settings | {RATE: rate}), test, 3


def on_small(args: argparse.Namespace) -> Cases:
  config, test = on_e2e(args, 2000)
  plan = {"privacy.epsilon": 3.0, "privacy.lot_size": 100, "train.steps": 30}
  for name, (settings, _, rate) in ROWS.items():
    yield name, overridden(config, plan | settings | {RATE: rate}), test, 4


def of_defaults(args: argparse.Namespace) -> Cases:
  """Beside PRISM in its authors' form, for five epochs in lots of 2√N."""
  for size, epsilon in (
    (300, 8.0),
    (300, 1.0),
    (2000, 8.0),
    (2000, 1.0),
    (10_000, 8.0),
  ):
    config, test = on_e2e(args, size)
    config.privacy.epsilon, lot = epsilon, max(64, round(2 * size**0.5))
    plan = {
      "lora.rank": 16,
      "privacy.lot_size": lot,
      "train.steps": round(5 * size / lot),
    }
    name = f"N = {size}, ε = {epsilon:g}"
    yield f"{name}, defaults", config, test, 0
    prism = overridden(config, method("prism", 0.9, "spectral") | plan)
    yield f"{name}, prism", prism, test, 0


PROBLEMS: dict[str, Callable[[argparse.Namespace], Cases]] = {
  "quickstart": on_quickstart,
  "small": on_small,
  "defaults": of_defaults,
}


def main() -> None:
  parser = argparse.ArgumentParser(usage=__doc__)
  parser.add_argument("problem", choices=PROBLEMS)
  parser.add_argument("model", nargs="?")
  parser.add_argument("data_dir", nargs="?")
  parser.add_argument("--only", action="append")
  args = parser.parse_args()
  warnings.simplefilter("ignore", checks.Notice)
  with tempfile.TemporaryDirectory() as args.scratch:
    for name, config, test, trials in PROBLEMS[args.problem](args):
      if any(text in name for text in args.only or [""]):
        runs = Runs(config, test)
        runs.report(name, runs.tuned_rate(trials) if trials else runs.job.rate)


if __name__ == "__main__":
  main()
