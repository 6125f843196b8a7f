"""All that must be shown on an accelerator, in stages of under nine minutes each.

    python benchmarks/accelerator.py DATA_DIR
    python benchmarks/accelerator.py DATA_DIR --minutes=9    # If time comes in slots.

It runs the mechanism's tests, with their bfloat16 cases, then `dpgeo benchmark`, then
DP-Muon's table on E2E with GPT-2, and keeps report.md up to date in --output. The same
command goes on from where it stopped. It needs the extras `test` and `peers`.
"""

import argparse
import contextlib
import dataclasses
import json
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from dpgeo import files
from dpgeo.speed import measuring
from dpgeo.speed.peers import ROUTES
from dpgeo.speed.report import machine
from dpgeo.speed.workloads import SIZES

ROOT = Path(__file__).parent.parent
LIMIT, GRACE = 480, 50  # Seconds for a stage, and then to save its state.
UNFINISHED = 3  # The exit status while stages are left.

_TESTS = (
  "gradients/test_sensitivity.py",
  "gradients/test_one_pass.py",
  "gradients/test_microbatches.py",
  "privacy/test_clipping.py",
  "privacy/test_noise.py",
  "training/test_step.py",
  "models/test_kernels.py",
)
_METHODS = ("dp-adam", "dp-muonbc", "dp-muon", "dp-sgd")
_TAIL = 15


@dataclasses.dataclass(frozen=True)
class Stage:
  """One Python command.

  Attributes:
    shown: the file that it adds to the report; by default, the end of its log.
    resumes: whether it keeps its work when it is stopped.
  """

  name: str
  arguments: Sequence[str]
  shown: Path | None = None
  resumes: bool = False


def stages(
  size: str, data_dir: str, output: Path, model: str | None
) -> Iterator[Stage]:
  """In order of importance. The smoke size has one of each kind of test and of row."""
  some = slice(1 if size == "smoke" else None)
  for path in _TESTS[some]:
    cases = ["-k", "bfloat16 and one_pass"] if size == "smoke" else []
    arguments = ["-m", "pytest", "-q", f"tests/{path}", *cases]
    yield Stage(f"test-{Path(path).stem.removeprefix('test_')}", arguments)

  for suite in SIZES[size]:
    for route in (
      ROUTES[some] if suite in ("clipping", "lora", "classifier") else [None]
    ):
      name = "-".join(filter(None, ["speed", suite, route]))
      arguments = ["-m", "dpgeo.experiments.benchmark", f"--size={size}"]
      arguments += [f"--only={suite}", f"--output={output / name}"]
      arguments += [f"--routes={route}"] if route else []
      yield Stage(name, arguments, output / name / f"{suite}.md")

  folder = output / "e2e"
  sweep = ["-m", "dpgeo.experiments.sweep", f"--config=muon_e2e:{size}", "--trials=1"]
  sweep += ["--seeds=1", f"--workdir={folder}", f"--data_dir={data_dir}"]
  sweep += [f"--config.model.name={model}"] if model else []
  # "dp-muon" is also part of "dp-muonbc", which has ended by then.
  for method in _METHODS[some]:
    yield Stage(f"e2e-{method}", [*sweep, f"--only={method}"], resumes=True)
  table = ["-m", "dpgeo.experiments.table", f"--workdir={folder}"]
  yield Stage("e2e-table", table, folder / "table.md")


def run(stage: Stage, log: Path, seconds: float) -> int | None:
  """The stage's exit status, or None if it had to be stopped."""
  # The tests would otherwise keep to the CPU, and turn off the compiler's optimiser.
  environment = {"JAX_PLATFORMS": "", "XLA_FLAGS": "", **os.environ}
  with log.open("ab") as file:
    process = subprocess.Popen(
      # Without -P, the clone's dpgeo/, which has no commands, hides the installed one.
      [sys.executable, "-P", *stage.arguments],
      cwd=ROOT,
      env=environment,
      stdout=file,
      stderr=file,
      start_new_session=True,  # So that its own processes can be stopped with it.
    )
  try:
    return process.wait(seconds)
  except subprocess.TimeoutExpired:
    return None
  finally:
    for request in (signal.SIGTERM, signal.SIGKILL):
      if process.poll() is None:
        os.killpg(process.pid, request)
        with contextlib.suppress(subprocess.TimeoutExpired):
          process.wait(GRACE)


def advance(
  plan: Sequence[Stage], output: Path, seconds: float, limit: float = LIMIT
) -> dict[str, str]:
  """Runs stages that have no verdict, for so many seconds. Returns the verdicts."""
  path, deadline = output / "verdicts.json", time.monotonic() + seconds
  verdicts = json.loads(path.read_bytes()) if path.exists() else {}
  allowed = min(limit, seconds)  # The first stage gets all of it, to the second.
  for stage in plan:
    while stage.name not in verdicts and allowed > 0:
      print(stage.name, flush=True)
      status = run(stage, output / f"{stage.name}.log", allowed)
      if status is not None:
        verdicts[stage.name] = "failed" if status else "done"
      elif allowed == limit and not stage.resumes:
        verdicts[stage.name] = "too slow"
      files.write_json(path, verdicts)
      files.write_whole(output / "report.md", report(plan, verdicts, output))
      allowed = min(limit, deadline - time.monotonic())
  return verdicts


def report(plan: Sequence[Stage], verdicts: dict[str, str], output: Path) -> str:
  """Each stage's verdict, and then what it showed."""
  lines = ["# dpgeo on an accelerator\n", "| Stage | Verdict |", "|---|---|"]
  lines += [f"| {s.name} | {verdicts.get(s.name, 'not run')} |" for s in plan]
  for stage in (s for s in plan if s.name in verdicts):
    if stage.shown and verdicts[stage.name] == "done":
      lines.append("\n" + stage.shown.read_text(encoding="utf-8"))
    else:
      log = (output / f"{stage.name}.log").read_text(encoding="utf-8", errors="replace")
      lines.append(f"\n## {stage.name}\n")
      lines += [f"    {line}" for line in log.splitlines()[-_TAIL:]]
  return "\n".join(lines) + "\n"


def main(arguments: Sequence[str] | None = None) -> int:
  parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
  )
  add = parser.add_argument
  add("data_dir", type=Path, help="a folder of benchmark files")
  add("--size", choices=["gpu", "smoke"], default="gpu")
  add("--output", type=Path, help="by default runs/accelerator-SIZE")
  add("--minutes", type=float, default=math.inf, help="end within so many")
  add("--model", type=Path, help="a folder with GPT-2, in place of the hub's")
  add("--only", nargs="+", default=[""], help="the stages whose names start so")
  add("--retry", action="store_true", help="run again what failed or was too slow")
  args = parser.parse_args(arguments)
  began = time.monotonic()
  if args.size == "gpu" and measuring.isolated(machine)["backend"] == "cpu":
    parser.error("JAX finds no accelerator. Install its build, or use --size=smoke.")
  if 60 * args.minutes < 2 * GRACE:
    parser.error(f"--minutes={args.minutes:g} leaves no time for a stage. Use 9.")

  output = (args.output or Path(f"runs/accelerator-{args.size}")).resolve()
  output.mkdir(parents=True, exist_ok=True)
  if args.retry and (path := output / "verdicts.json").exists():
    kept = {k: v for k, v in json.loads(path.read_bytes()).items() if v == "done"}
    files.write_json(path, kept)
  model = args.model and str(args.model.resolve())
  plan = list(stages(args.size, str(args.data_dir.resolve()), output, model))
  chosen = [stage for stage in plan if stage.name.startswith(tuple(args.only))]
  if not chosen:
    parser.error(f"No stage's name starts with {args.only[0]}. One is {plan[0].name}.")
  left = 60 * args.minutes - GRACE - (time.monotonic() - began)
  verdicts = advance(chosen, output, left, min(LIMIT, left))
  files.write_whole(output / "report.md", report(plan, verdicts, output))
  print(f"The report is {output / 'report.md'}.")
  if any(stage.name not in verdicts for stage in chosen):
    print("Stages are left. The same command goes on.")
    return UNFINISHED
  return int(any(verdicts[stage.name] != "done" for stage in chosen))


if __name__ == "__main__":
  raise SystemExit(main())
