"""Times this dpgeo beside another, on E2E with the real models.

    pip install --no-deps --target=OTHER A_CHECKOUT_OF_THE_OTHER
    python benchmarks/versions.py OTHER DATA_DIR [--only CASE ...]

Each version has a process of its own. The two take turns of a second on the whole
machine, and each is charged for its own turns, so that a machine's drift hits both.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

_TURN = 1.0
_DISTILGPT2 = {"model.name": "distilbert/distilgpt2", "privacy.lot_size": 512}
_FINETUNE = {
  "data.task": "e2e",
  "data.eval_share": 0.0,
  "data.max_length": 100,
  "privacy.delta": 8e-6,
}
# A config, and the changes to it. Each run is stopped after its first step.
_RUNS: dict[str, tuple[str, dict[str, Any]]] = {
  "adapters": ("finetune", _FINETUNE | _DISTILGPT2),
  "all-weights": ("e2e", _DISTILGPT2),
  "launch": ("e2e", _DISTILGPT2 | {"privacy.lot_size": 16, "train.steps": 4}),
  "smollm2": ("finetune", _FINETUNE | {"privacy.lot_size": 8, "train.steps": 4}),
}
CASES = (*_RUNS, "scoring")


def mark(name: str, **facts: Any) -> None:
  """Tells the timekeeper that a point has been reached."""
  print(json.dumps({"name": name, **facts}), flush=True)


def take_a_step(case: str, data_dir: str, dtype: str) -> None:
  """`dpgeo train`, up to the end of its first step."""
  import jax

  from dpgeo.experiments import train
  from dpgeo.training import loop

  def make_step(*settings: Any, make: Any = loop.make_step) -> Callable[..., None]:
    def only_step(*arguments: Any) -> None:
      mark("compiling")
      step = make(*settings).lower(*arguments).compile()
      # In ff575df the second argument is the microbatches themselves.
      mark("compiled", buckets=len(getattr(settings[1], "microbatches", settings[1])))
      _, diagnostics = jax.block_until_ready(step(*arguments))
      mark("stepped", examples=int(diagnostics.examples))
      raise SystemExit

    return only_step

  vars(loop)["make_step"] = make_step
  config, changes = _RUNS[case]
  changes = changes | {"data.max_eval_records": 0, "model.dtype": dtype}
  flags = [f"--config.{name}={value}" for name, value in changes.items()]
  with tempfile.TemporaryDirectory() as run:
    train.main(
      [f"--config={config}", *flags, f"--workdir={run}", f"--data_dir={data_dir}"]
    )


def score(release: str, data_dir: str, every: int, dtype: str) -> None:
  """Scores a release on each `every`-th test input, with all its references."""
  from dpgeo.data import benchmarks
  from dpgeo.evaluation.scoring import Scorer
  from dpgeo.evaluation.text_model import TextModel

  (test,) = benchmarks.tests("e2e", data_dir).values()
  kept = set(list(dict.fromkeys(row[0] for row in test.rows))[::every])
  test = test.select([i for i, row in enumerate(test.rows) if row[0] in kept])
  model = TextModel.load(release, dtype, None, ())
  mark("loaded")
  scores = Scorer(model, "e2e", 100, None, True, None, 16)._descriptions(test)
  mark("scored", **{name: found.value for name, found in scores.items()})


@dataclasses.dataclass
class Contender:
  """A process that runs only in its turns."""

  name: str
  process: subprocess.Popen
  seconds: float = 0.0
  marks: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
  peak: int | None = None  # In bytes, once it has ended.

  def take_turn(self) -> None:
    """Lets it run until its next mark, or for a turn at most."""
    output: Any = self.process.stdout
    start = time.perf_counter()
    os.kill(self.process.pid, signal.SIGCONT)  # Popen would reap it, and lose its peak.
    line = output.readline() if select.select([output], [], [], _TURN)[0] else None
    self.seconds += time.perf_counter() - start
    if line == b"":
      _, status, usage = os.wait4(self.process.pid, 0)
      if code := os.waitstatus_to_exitcode(status):
        raise SystemExit(
          f"{self.name} ended with status {code}. Its own error, if any, is above."
        )
      self.peak = 1024 * usage.ru_maxrss
      return
    os.kill(self.process.pid, signal.SIGSTOP)
    if line:
      found = json.loads(line)
      self.marks[found["name"]] = found | {"at": self.seconds}

  def between(self, first: str, second: str) -> float:
    """Its own seconds from one mark to another."""
    return self.marks[second]["at"] - self.marks[first]["at"]


def race(environments: Mapping[str, dict[str, str]], case: str) -> list[Contender]:
  """Runs a case to its end in each version's environment."""
  contenders = []
  with contextlib.ExitStack() as stack:
    for name, environment in environments.items():
      command = [sys.executable, __file__, *sys.argv[1:], f"--as_worker={case}"]
      process = subprocess.Popen(
        command, bufsize=0, stdout=subprocess.PIPE, env=os.environ | environment
      )
      process.send_signal(signal.SIGSTOP)
      stack.callback(process.kill)
      contenders.append(Contender(name, process))
    while running := [c for c in contenders if c.peak is None]:
      for contender in running:
        contender.take_turn()
  return contenders


def figures(case: str, c: Contender) -> Iterator[tuple[str, float]]:
  """What a case is run for."""
  if case == "scoring":
    yield "s", c.between("loaded", "scored")
    yield from ((name, c.marks["scored"][name]) for name in ("NLL", "BLEU"))
  elif case == "launch":
    yield "s to the end of step 1", c.marks["stepped"]["at"]
  else:
    yield "buckets", c.marks["compiled"]["buckets"]
    yield "s to compile", c.between("compiling", "compiled")
    if case != "smollm2":
      seconds = c.between("compiled", "stepped")
      yield "examples/s", c.marks["stepped"]["examples"] / seconds
  yield "peak GB", (c.peak or 0) / 1e9


def main() -> None:
  parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
  )
  parser.add_argument("other", type=Path, help="a folder with the other dpgeo")
  parser.add_argument("data_dir")
  parser.add_argument("--only", nargs="+", choices=CASES, default=list(_RUNS))
  parser.add_argument("--release", help="for scoring: a model trained on E2E")
  parser.add_argument("--every", type=int, default=1, help="score each n-th input")
  parser.add_argument("--dtype", default="auto", help="the type that both compute in")
  parser.add_argument("--as_worker", help=argparse.SUPPRESS)
  args = parser.parse_args()
  if args.as_worker == "scoring":
    return score(args.release, args.data_dir, args.every, args.dtype)
  if args.as_worker:
    return take_a_step(args.as_worker, args.data_dir, args.dtype)
  if not (args.other / "dpgeo").is_dir():
    parser.error(f"{args.other} has no dpgeo. Install it there with pip's --target.")
  if "scoring" in args.only and not args.release:
    parser.error("scoring needs --release.")

  print("| Case | Figure | The other | This | Ratio |\n|---|---|---|---|---|")
  for case in args.only:
    with tempfile.TemporaryDirectory() as caches:
      this_one = {"JAX_COMPILATION_CACHE_DIR": f"{caches}/this"}
      the_other = {"JAX_COMPILATION_CACHE_DIR": f"{caches}/other"}
      the_other |= {"PYTHONPATH": str(args.other.resolve())}
      environments = {"The other version": the_other, "This version": this_one}
      for _ in range(2 if case == "launch" else 1):  # The first fills the caches.
        other, this = race(environments, case)
    for (name, x), (_, y) in zip(
      figures(case, other), figures(case, this), strict=True
    ):
      print(f"| {case} | {name} | {x:.4g} | {y:.4g} | {y / x:.2f} |", flush=True)


if __name__ == "__main__":
  main()
