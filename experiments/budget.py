"""Gives σ for a target ε, or ε for a given σ; or checks and adds up runs.

  dpgeo budget --num_examples=42061 --lot_size=1024 --steps=410 --delta=1e-5 --epsilon=8
  dpgeo budget --num_examples=9919 --lot_size=64 --steps=300 --noise_multiplier=0.7
  dpgeo budget runs/first runs/second

A path is a privacy.json, a release, a run, or a folder of runs such as a sweep. Each
report's ε is computed again from its own fields. Then all are composed, as for someone
who is in every run.
"""

import dataclasses
import json
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from absl import flags

from dpgeo import PrivacyPlan, UsageError, files
from dpgeo.privacy import composition
from dpgeo.privacy.report import (
  FILE,
  FORMAT_VERSION,
  PLANNED_FILE,
  describe,
  guarantee,
  json_number,
  round_up,
)

from . import command

_FLAGS: tuple[command.Flag, ...] = (
  (flags.DEFINE_integer, "num_examples", None, "N, the number of records."),
  (flags.DEFINE_integer, "lot_size", None, "the expected size of a Poisson lot."),
  (flags.DEFINE_integer, "steps", None, "the number of lots."),
  (flags.DEFINE_float, "delta", 1e-5, "δ; by default 1e-5, or the runs' smallest."),
  (flags.DEFINE_float, "epsilon", None, "the ε to find σ for."),
  (flags.DEFINE_float, "noise_multiplier", None, "the σ to find ε for."),
  (flags.DEFINE_string, "accountant", "pld", "pld (the default) or rdp."),
  (flags.DEFINE_bool, "json", False, "print JSON, with all digits."),
)


def main(arguments: list[str]) -> None:
  values = command.define(*_FLAGS)
  if paths := command.parse(values, arguments, __doc__, [], paths=True):
    _add_up(values, paths)
  else:
    _plan(values)


def _plan(values: flags.FlagValues) -> None:
  command.require(values, ["num_examples", "lot_size", "steps"])
  if (values.epsilon is None) == (values.noise_multiplier is None):
    raise UsageError(
      "Give either --epsilon, to find σ, or --noise_multiplier, to find ε."
    )

  names = ("num_examples", "lot_size", "steps", "delta", "accountant")
  shared: dict[str, Any] = {name: values[name].value for name in names}
  if values.epsilon is None:
    plan = PrivacyPlan(noise_multiplier=values.noise_multiplier, **shared)
  else:
    plan = PrivacyPlan.calibrate(epsilon=values.epsilon, **shared)

  if values.json:
    print(json.dumps(_fields(plan)))
    return
  print(f"noise_multiplier  {round_up(plan.noise_multiplier, digits=5)}")
  print(f"epsilon           {round_up(plan.epsilon(), digits=5)}")
  print(f"epochs            {plan.steps * plan.sampling_rate:.3g}")
  print(f"With Poisson lots, by the {plan.accountant} accountant: {describe(plan)}")


def _add_up(values: flags.FlagValues, paths: list[str]) -> None:
  if given := [n for n in values if values[n].present and n not in ("delta", "json")]:
    raise UsageError(f"Each report has its own settings. Leave out --{given[0]}.")
  found = {p.resolve(): p for path in paths for p in _reports(path)}
  plans, units = {}, set()
  for path in found.values():
    report = files.read_versioned(path, FORMAT_VERSION)
    try:
      plans[path] = composition.recheck(report)
    except UsageError as error:
      raise UsageError(f"{path} fails its check. {error}") from None
    units.add(report["privacy_unit"])
  if len(units) > 1:
    raise UsageError(
      "Some of these runs protect a record and some a person, and such guarantees do "
      "not add up. Give the runs of one kind at a time."
    )
  delta = min(plan.delta for plan in plans.values())
  delta = values.delta if values["delta"].present else delta
  epsilon = composition.compose(list(plans.values()), delta)
  sentence = guarantee(epsilon, delta, units.pop())

  if values.json:
    runs = [{"report": str(path), **_fields(plan)} for path, plan in plans.items()]
    total = {"epsilon": json_number(epsilon), "delta": delta, "guarantee": sentence}
    print(json.dumps(total | {"runs": runs}))
    return
  for path, plan in plans.items():
    unfinished = " (not released, so all its planned steps count)"
    print(
      f"Checked: ε = {round_up(plan.epsilon())}, δ = {round_up(plan.delta)} in {path}"
      + unfinished * (path.name == PLANNED_FILE)
    )
  print(f"In all, for {len(plans)} run(s): {sentence}")


def _reports(name: str) -> list[Path]:
  path = Path(os.path.expanduser(name))  # noqa: PTH111 (It never raises.)
  try:
    found = [path] if path.is_file() else list(_search(path, set()))
  except OSError as error:  # To skip it would understate the total.
    raise UsageError(
      f"{error.filename} cannot be read: {error.strerror}. Mend that, or name each "
      "run's folder, release or report."
    ) from None
  if not found:
    raise UsageError(f"{path} holds no {FILE}. Name a run's folder or a release.")
  return found


def _search(folder: Path, seen: set[Path]) -> Iterator[Path]:
  """One report for each run, also behind links: its release's, or else its plan's."""
  entries = {path.name: path for path in sorted(folder.iterdir())}
  if PLANNED_FILE in entries:
    released = folder / "release" / FILE
    yield released if released.exists() else entries[PLANNED_FILE]
    for part in ("private", "release", "release.partial"):
      entries.pop(part, None)
  elif FILE in entries:
    yield entries[FILE]
  seen.add(folder.resolve())
  for path in entries.values():
    if stat.S_ISDIR(path.stat().st_mode) and path.resolve() not in seen:
      yield from _search(path, seen)


def _fields(plan: PrivacyPlan) -> dict[str, Any]:
  return dataclasses.asdict(plan) | {"epsilon": json_number(plan.epsilon())}


if __name__ == "__main__":
  raise SystemExit(command.run(main))
