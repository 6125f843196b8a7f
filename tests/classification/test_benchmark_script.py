"""The script that makes the guide's figures, on a small set in SST-2's layout."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.classification.small import tickets
from tests.training.runs import read_json

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "classifiers.py"


def test_a_changed_run_is_stored_under_its_changes(bert, tmp_path, monkeypatch):
  rows = [(text, int(label == "billing")) for text, label in tickets(260)]
  (data := tmp_path / "sst2").mkdir()
  for name, part in {"train.tsv": rows[:200], "dev.tsv": rows[200:]}.items():
    lines = [f"{text}\t{label}\n" for text, label in [("sentence", "label"), *part]]
    (data / name).write_text("".join(lines))
  changes = ["lora.rank=0", "train.steps=3", "train.buckets=1"]
  flags = [f"--model={bert}", f"--export={tmp_path / 'out'}", "--change", *changes]
  monkeypatch.setattr(sys, "argv", [str(SCRIPT), str(tmp_path), "sst2", *flags])
  runpy.run_path(str(SCRIPT))["main"]()

  folder = tmp_path / "out" / "sst2" / ",".join([*changes, "epsilon=8"])
  assert read_json(folder / "config.json")["lora"]["rank"] == 0
  assert read_json(folder / "privacy.json")["steps"] == 3
  right = np.loadtxt(folder / "predictions.txt") == [label for _, label in rows[200:]]
  scores = read_json(folder / "results.json")["test"]
  assert scores["accuracy"] == pytest.approx(right.mean())
