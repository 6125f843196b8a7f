"""The papers' tables: each runs at its smoke size, from sweep to table."""

import csv
import json
import math

import pytest

from dpgeo.experiments import cli

GLUE = ["CoLA", "SST-2", "MRPC", "STS-B", "QQP", "MNLI", "QNLI", "RTE"]
MATH = ["GSM8K", "AQuA", "MAWPS", "SVAMP"]
TABLES = {
  "muon_e2e": (4, ["NLL", "BLEU", "ROUGE-L"]),
  "muon_dart": (4, ["NLL", "BLEU", "ROUGE-L"]),
  "prism_main": (7, [*MATH, "Math"]),
  "prism_ranks": (1, [*GLUE, *MATH, "Average"]),
  "prism_backbones": (1, [*MATH, "Math"]),
}


@pytest.mark.parametrize("name", TABLES)
def test_the_smoke_size(name, long_gpt2, excerpts, tmp_path, monkeypatch, capsys):
  monkeypatch.chdir(tmp_path)
  flags = [f"--config.model.name={long_gpt2}", f"--data_dir={excerpts}"]
  assert cli.main(["sweep", f"--config={name}:smoke", *flags]) == 0
  capsys.readouterr()
  assert cli.main(["table"]) == 0
  printed, folder = capsys.readouterr().out, tmp_path / "runs" / f"{name}-smoke"
  assert ", with changed settings\n" in printed
  assert "Changed from the config: model.name=" in printed
  assert "Unfinished" not in printed
  assert ("a substitute for Math-10K" in printed) == name.startswith("prism")

  rows = list(csv.DictReader((folder / "table.csv").read_text("utf-8").splitlines()))
  count, columns = TABLES[name]
  assert len(rows) == count
  for row in rows:
    assert all(math.isfinite(float(row[column])) for column in columns)
    stated = row.get("Privacy", "ε = 8" if name.startswith("muon") else "ε = 6")
    target = math.inf if stated == "none" else float(stated[-1])
    assert 0.99 * target <= float(row["Accounted ε"]) <= target
    if "Average" in row:
      twelve = [float(row[column]) for column in GLUE + MATH]
      assert float(row["Average"]) == pytest.approx(sum(twelve) / 12)

  run = next(folder.rglob("scores.json")).parent
  stored = json.loads((run / "scores.json").read_text("utf-8"))["tests"][0]["scores"]
  assert cli.main(["evaluate", f"--workdir={run}", "--test"]) == 0
  assert json.loads(capsys.readouterr().out) == stored
  assert all(score["protocol"] for score in stored.values())
  if name == "muon_e2e":  # A quick look at fewer records replaces nothing.
    assert (
      cli.main(["evaluate", f"--workdir={run}", "--test", "--max_records=1", flags[1]])
      == 0
    )
    assert ". 1 of " in json.loads(capsys.readouterr().out)["BLEU"]["protocol"]
    assert cli.main(["table", "--config=muon_e2e:smoke"]) == 0
    assert capsys.readouterr().out == printed
