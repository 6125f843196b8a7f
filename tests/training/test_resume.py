import shutil

import pytest

import dpgeo
from dpgeo import training
from dpgeo.training.folder import RunFolder
from dpgeo.training.loop import Loop
from tests.tiny_model import write_tiny_gpt2
from tests.training.runs import contents, tiny_config

SETTINGS = {
  "optimizer.name": "prism",
  "lora.rank": 2,
  "lora.targets": "up",
  "lora.dropout": 0.1,
}


@pytest.fixture(scope="module")
def runs(tiny_gpt2, tmp_path_factory):
  """A finished run, and a copy of its folder as it stood after step 2."""
  root, save = tmp_path_factory.mktemp("runs"), Loop.save

  def save_and_copy(self, state):
    save(self, state)
    if dpgeo.spent(state.optimizer).steps == 2:
      shutil.copytree(root / "whole", root / "broken")

  with pytest.MonkeyPatch.context() as patch:
    patch.setattr(Loop, "save", save_and_copy)
    training.train(tiny_config(tiny_gpt2, **SETTINGS), root / "whole")
  return root / "whole", root / "broken"


@pytest.fixture
def broken(runs, tmp_path):
  return shutil.copytree(runs[1], tmp_path / "run")


def assert_same_outputs(found, expected):
  assert contents(found / "release") == contents(expected / "release")
  for name in ("results.json", "metrics.jsonl"):
    assert (found / name).read_text() == (expected / name).read_text()


def test_a_resumed_run_ends_bit_identical(tiny_gpt2, runs, broken, monkeypatch, capsys):
  monkeypatch.chdir(broken.parent)
  training.train(
    tiny_config(tiny_gpt2, **SETTINGS, **{"train.checkpoint_every": 5}), "run"
  )
  assert "Resuming after step 2" in capsys.readouterr().err
  assert_same_outputs(broken, runs[0])


def test_a_run_that_died_while_releasing_releases_the_same_weights(
  tiny_gpt2, runs, tmp_path
):
  run = shutil.copytree(runs[0], tmp_path / "run")
  (run / "results.json").unlink()
  (run / "release").rename(run / "private" / "release.partial")
  training.train(tiny_config(tiny_gpt2, **SETTINGS), run)
  assert_same_outputs(run, runs[0])


@pytest.mark.parametrize(
  ("change", "message"),
  [
    ({"privacy.epsilon": 3.0}, "privacy.epsilon was 8.0 and is now 3.0"),
    ({"train.steps": 9}, "train.steps was 6"),
    ({"optimizer.name": "dp_adam"}, "optimizer.name was 'prism'"),
    ({"data.train": "mine.csv"}, "the training data has changed"),
    ({"model.name": "./other"}, "the model has changed"),
  ],
)
def test_resuming_with_a_change_is_refused_by_name(
  tiny_gpt2, broken, monkeypatch, change, message
):
  monkeypatch.chdir(broken.parent)
  (broken.parent / "mine.csv").write_text("prompt,completion\n" + "cough,rest\n" * 20)
  write_tiny_gpt2(broken.parent / "other", layers=2)
  before = (
    contents(broken / "private" / "checkpoints"),
    (broken / "config.json").read_text(),
  )
  with pytest.raises(dpgeo.UsageError, match=message):
    training.train(tiny_config(tiny_gpt2, **SETTINGS | change), broken)
  assert (
    contents(broken / "private" / "checkpoints"),
    (broken / "config.json").read_text(),
  ) == before


def test_a_damaged_checkpoint_is_named(tiny_gpt2, broken):
  shutil.rmtree(broken / "private" / "checkpoints" / "2" / "state")
  with pytest.raises(dpgeo.UsageError, match="checkpoints/2 cannot be read"):
    training.train(tiny_config(tiny_gpt2, **SETTINGS), broken)


def test_a_finished_run_is_never_overwritten(tiny_gpt2, runs):
  before = contents(runs[0])
  same = tiny_config(tiny_gpt2, **SETTINGS, **{"train.microbatch_size": 3})
  assert training.train(same, runs[0])["steps"] == 6
  with pytest.raises(dpgeo.UsageError, match="finished run, in which seed was 0"):
    training.train(tiny_config(tiny_gpt2, **SETTINGS, seed=1), runs[0])
  assert contents(runs[0]) == before


def test_someone_else_s_files_are_never_overwritten(tiny_gpt2, tmp_path):
  (tmp_path / "config.json").write_text("mine")
  with pytest.raises(dpgeo.UsageError, match=r"config.json exists"):
    training.train(tiny_config(tiny_gpt2), tmp_path)
  assert (tmp_path / "config.json").read_text() == "mine"


def test_two_runs_cannot_share_a_folder(tiny_gpt2, broken):
  with (
    RunFolder(broken).claimed(),
    pytest.raises(dpgeo.UsageError, match="Another run"),
  ):
    training.train(tiny_config(tiny_gpt2, **SETTINGS), broken)
