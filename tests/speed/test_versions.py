"""The timekeeper that sets two versions against each other."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "versions.py"
Contender = runpy.run_path(str(SCRIPT))["Contender"]
MARK = """print('{"name": "loaded", "examples": 3}', flush=True)"""


def finished(program):
  command = [sys.executable, "-c", program]
  with subprocess.Popen(command, bufsize=0, stdout=subprocess.PIPE) as process:
    contender = Contender("The other version", process)
    while contender.peak is None:
      contender.take_turn()
  return contender


def test_a_version_that_ends_well_has_its_marks_and_its_peak():
  contender = finished(f"held = b'x' * 50_000_000; {MARK}")
  assert contender.marks["loaded"]["examples"] == 3
  assert contender.peak > 50_000_000


@pytest.mark.parametrize(
  "ending, status", [("exit(2)", 2), ("import signal; signal.raise_signal(9)", -9)]
)
def test_a_version_that_fails_is_named(ending, status):
  with pytest.raises(SystemExit, match=f"The other version ended with status {status}"):
    finished(f"{MARK}; {ending}")
