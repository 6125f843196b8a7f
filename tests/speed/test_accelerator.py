"""The one command for an accelerator, on a CPU."""

import importlib.util
import math
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "accelerator.py"
spec = importlib.util.spec_from_file_location("accelerator", SCRIPT)
spec.loader.exec_module(accelerator := importlib.util.module_from_spec(spec))
Stage = accelerator.Stage

FOR_EVER = "import signal; signal.pause()"


def test_each_stage_gets_one_verdict_and_keeps_it(tmp_path):
  plan = [
    Stage("good", ["-c", "print('all is well')"]),
    Stage("bad", ["-c", "1 / 0"]),
  ]
  for _ in range(2):
    verdicts = accelerator.advance(plan, tmp_path, math.inf)
    assert verdicts == {"good": "done", "bad": "failed"}
  report = (tmp_path / "report.md").read_text()
  assert report.count("all is well") == report.count("ZeroDivisionError") == 1


def test_a_stage_that_is_stopped_stays_open_unless_it_can_never_end(tmp_path):
  endless = Stage("endless", ["-c", FOR_EVER])
  resuming = Stage("resuming", ["-c", FOR_EVER], resumes=True)
  assert accelerator.advance([endless, resuming], tmp_path, 0.1, limit=1) == {}
  assert "| endless | not run |" in (tmp_path / "report.md").read_text()
  assert accelerator.advance([resuming], tmp_path, 0.1, limit=0.1) == {}
  assert accelerator.advance([endless], tmp_path, 9, 0.1) == {"endless": "too slow"}
  assert accelerator.LIMIT + accelerator.GRACE < 9 * 60


def test_a_stage_finds_the_installed_commands_from_a_clone(tmp_path, monkeypatch):
  (tmp_path / "dpgeo").mkdir()
  (tmp_path / "dpgeo" / "__init__.py").touch()
  monkeypatch.setattr(accelerator, "ROOT", tmp_path)
  stage = Stage("import", ["-c", "import dpgeo.experiments.benchmark"])
  assert accelerator.advance([stage], tmp_path, math.inf) == {"import": "done"}


def test_the_smoke_size(excerpts, long_gpt2, tmp_path):
  flags = [str(excerpts), "--size=smoke", f"--output={tmp_path / 'out'}"]
  flags += [f"--model={long_gpt2}", "--only", "test", "speed-decoding", "e2e"]
  status = accelerator.main(flags)
  report = (tmp_path / "out" / "report.md").read_text(encoding="utf-8")
  assert status == 0, report
  row = "| DP-Adam | all weights | 8 |"
  for part in (" passed", "## decoding", row, "| speed-muon | not run |"):
    assert part in report


def test_the_full_size_refuses_a_cpu(tmp_path, monkeypatch, capsys):
  monkeypatch.setattr(accelerator.measuring, "isolated", lambda _: {"backend": "cpu"})
  with pytest.raises(SystemExit):
    accelerator.main([str(tmp_path)])
  assert "--size=smoke" in capsys.readouterr().err
