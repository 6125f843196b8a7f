import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "kills.py"


def test_a_run_killed_while_saving_training_and_releasing_ends_bit_identical(tiny_gpt2):
  done = subprocess.run(
    [sys.executable, SCRIPT, tiny_gpt2, "3"], capture_output=True, text=True
  )
  assert done.returncode == 0, done.stdout + done.stderr
  assert "Kill 1 (checkpoint): newest checkpoint" in done.stdout
  assert "All 12 files are bit-identical" in done.stdout
