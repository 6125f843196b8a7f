"""The data sets that a config can name."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from dpgeo import checks
from dpgeo.data import clinic, e2e
from dpgeo.data.pairs import TextPair, read_pairs


class Splits(NamedTuple):
  """Training and held-out records, and a label that says what they are."""

  label: str
  train: list[TextPair]
  eval: list[TextPair]


class _Task(NamedTuple):
  label: str
  load: Callable[[str, str | Path | None], list[TextPair]]
  read: Callable[[str], list[TextPair]]  # A user's file in this task's format.


_TASKS = {
  "clinic": _Task(
    "synthetic clinic notes (no real patients)",
    lambda split, _: clinic.load(split),
    lambda path: read_pairs(path, "prompt", "completion"),
  ),
  "e2e": _Task("E2E NLG", e2e.load, e2e.read),
}


def load_splits(
  task: str, train: str, held_out: str, data_dir: str | Path | None
) -> Splits:
  """A task's records, or those of the files that replace them.

  A training file of the user's gets no held-out records unless they name a second file.
  """
  checks.choice("data.task", task, _TASKS)
  label, load, read = _TASKS[task]
  if train:
    return Splits(Path(train).name, read(train), read(held_out) if held_out else [])
  return Splits(
    label,
    load("train", data_dir),
    read(held_out) if held_out else load("eval", data_dir),
  )
