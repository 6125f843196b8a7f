"""Kills a run at random moments, and checks that it ends as an unbroken one does.

  python tests/tiny_model.py tiny
  python benchmarks/kills.py tiny 20

A third of the kills aim at a checkpoint or the release while it is being written.
"""

import itertools
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

SETTINGS = {
  "lora.rank": 2,
  "lora.targets": "up",
  "lora.dropout": 0.1,
  "privacy.lot_size": 8,
  "data.max_eval_records": 4,
  "train.checkpoint_every": 3,
  "train.eval_every": 10,
  "train.diagnostics": True,
}
OUTPUTS = "release/*", "*.json", "metrics.jsonl", "private/diagnostics.jsonl"


def start(model: str, steps: int, run: Path) -> subprocess.Popen[bytes]:
  settings = SETTINGS | {"model.name": model, "train.steps": steps}
  flags = [f"--config.{name}={value}" for name, value in settings.items()]
  command = [sys.executable, "-Pm", "dpgeo.experiments.train", "--config=quickstart"]
  with run.with_suffix(".log").open("ab") as log:
    return subprocess.Popen(
      [*command, *flags, f"--workdir={run}"], stdout=log, stderr=log
    )


def wait(process: subprocess.Popen[bytes], until: Callable[[], object]) -> None:
  while process.poll() is None and not until():
    time.sleep(0.001)


def newest(run: Path) -> int:
  names = (path.name for path in run.glob("private/checkpoints/*"))
  return max((int(name) for name in names if name.isdecimal()), default=-1)


def kill(process: subprocess.Popen[bytes], run: Path, aim: str, delay: float) -> str:
  """Kills it at its aim, and says what it was doing."""
  before = newest(run)
  partial = [run / "private/checkpoints/partial", run / "release.partial"]
  if aim != "anywhere":
    wait(process, lambda: newest(run) > before or partial[1].exists())
  if aim in ("checkpoint", "release"):
    wait(process, partial[aim == "release"].exists)
  time.sleep(delay)
  process.kill()
  if process.wait() > 0:
    sys.exit(run.with_suffix(".log").read_text())
  assert newest(run) >= before, "A checkpoint was lost."
  if process.returncode == 0:
    return "too late: the run had ended"
  left = ", ".join(path.name for path in partial if path.exists()) or "nothing"
  return f"newest checkpoint {newest(run)}, {left} unfinished"


def outputs(run: Path) -> dict[Path, bytes]:
  paths = (path for pattern in OUTPUTS for path in run.glob(pattern))
  return {path.relative_to(run): path.read_bytes() for path in paths}


def main(model: str, kills: int, seed: int = 0) -> None:
  rng, steps = random.Random(seed), 20 * kills
  with tempfile.TemporaryDirectory() as scratch:
    whole, broken = Path(scratch, "whole"), Path(scratch, "broken")
    began, process = time.monotonic(), start(model, steps, whole)
    wait(process, lambda: newest(whole) >= 0)
    # The two runs must share their secrets. The first step is still being compiled.
    shutil.copytree(whole / "private", broken / "private")
    wait(process, lambda: newest(whole) > 0)
    starting = time.monotonic() - began
    assert process.wait() == 0, whole.with_suffix(".log").read_text()

    longest = {"checkpoint": 0.03, "training": 0.3, "anywhere": starting / 2}
    aims = [*itertools.islice(itertools.cycle(longest), kills - 1), "release"]
    for number, aim in enumerate(aims, 1):
      delay = rng.uniform(0, longest.get(aim, 0.005))
      found = kill(start(model, steps, broken), broken, aim, delay)
      print(f"Kill {number} ({aim}): {found}", flush=True)
    assert start(model, steps, broken).wait() == 0, broken.with_suffix(
      ".log"
    ).read_text()
    assert outputs(broken) == outputs(whole), "The runs differ."
    print(f"All {len(outputs(whole))} files are bit-identical after {steps} steps.")


if __name__ == "__main__":
  main(sys.argv[1], *map(int, sys.argv[2:]))
