"""The script that makes the guide's figures, on a small set in SST-2's layout."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.classification.small import tickets
from tests.training.runs import copying, read_json

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "classifiers.py"


def test_a_run_is_stored_under_its_changes_and_can_go_on(bert, tmp_path, monkeypatch):
  rows = [(text, int(label == "billing")) for text, label in tickets(260)]
  (data := tmp_path / "sst2").mkdir()
  for name, part in {"train.tsv": rows[:200], "dev.tsv": rows[200:]}.items():
    lines = [f"{text}\t{label}\n" for text, label in [("sentence", "label"), *part]]
    (data / name).write_text("".join(lines))
  changes = ["lora.rank=0", "train.steps=3", "train.buckets=1"]
  changes.append("train.checkpoint_every=2")
  name = Path("sst2", ",".join([*changes, "epsilon=8"]))

  def stored_in(export):
    flags = [f"--model={bert}", f"--export={export}", f"--workdir={tmp_path / 'runs'}"]
    argv = [str(SCRIPT), str(tmp_path), "sst2", *flags, "--change", *changes]
    monkeypatch.setattr(sys, "argv", argv)
    runpy.run_path(str(SCRIPT))["main"]()
    return export / name

  run, stopped = tmp_path / "runs" / name, tmp_path / "stopped"
  with copying(run, stopped, after=2):
    folder = stored_in(tmp_path / "whole")
  assert not run.exists()
  assert read_json(folder / "config.json")["lora"]["rank"] == 0
  assert read_json(folder / "privacy.json")["steps"] == 3
  right = np.loadtxt(folder / "predictions.txt") == [label for _, label in rows[200:]]
  whole = read_json(folder / "results.json")
  assert whole["test"]["accuracy"] == pytest.approx(right.mean())

  stopped.rename(run)
  resumed = read_json(stored_in(tmp_path / "resumed") / "results.json")
  assert resumed["test"] == whole["test"]  # A new run would draw other noise.
  assert set(whole) - set(resumed) == {"minutes", "peak_gb"}
