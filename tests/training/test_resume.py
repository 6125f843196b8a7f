import resource
import shutil
import signal
from pathlib import Path

import jax
import pytest
from safetensors.numpy import load_file

import dpgeo
from dpgeo import training
from dpgeo.privacy.ledger import find_mechanism
from dpgeo.tasks.language import running
from dpgeo.training import replay
from dpgeo.training.checkpoints import Checkpoints
from dpgeo.training.folder import RunFolder
from dpgeo.training.loop import Loop
from tests.helpers import assert_close, flat, norm
from tests.tiny_model import write_tiny_gpt2
from tests.training.runs import contents, copying, read_json, tiny_config

SETTINGS = {
  "optimizer.name": "prism",
  "lora.rank": 2,
  "lora.targets": "up",
  "lora.dropout": 0.1,
}


@pytest.fixture(scope="module")
def runs(tiny_gpt2, tmp_path_factory):
  """A finished run, and a copy of its folder as it stood after step 2."""
  root = tmp_path_factory.mktemp("runs")
  with copying(root / "whole", root / "broken", after=2):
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
  (run / "release").rename(run / "release.partial")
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


WEIGHTS = "release/adapter_model.safetensors"


def test_a_changed_microbatch_size_changes_only_the_rounding(
  tiny_gpt2, runs, broken, monkeypatch
):
  monkeypatch.setattr(replay, "is_exact", lambda *_: True)
  config = tiny_config(tiny_gpt2, **SETTINGS, **{"train.microbatch_size": 3})
  training.train(config, broken)
  assert_close(*(load_file(run / WEIGHTS) for run in (broken, runs[0])), 1e-4)


def secrets_of(tiny_gpt2, run, monkeypatch, **settings):
  """Those of the noise and of the lots, with which the run would go on."""

  def stop(_, state):
    raise StopIteration(
      find_mechanism(state.optimizer)[1].secret, state.sampling_secret
    )

  monkeypatch.setattr(Loop, "advance", stop)
  with pytest.raises(StopIteration) as stopped:
    training.train(tiny_config(tiny_gpt2, **SETTINGS | settings), run)
  return {tuple(secret.tolist()) for secret in stopped.value.args}


@pytest.mark.parametrize(
  "change",
  [
    {"train.microbatch_size": 3},
    {"train.remat": True},
    {"train.buckets": 8},
    {"mesh.data": 2},
    ("dpgeo.hardware.instructions", list),
    ("dpgeo.hardware.describe", lambda: "64 cores"),
    ("jaxlib.__version__", "9.9"),
    ("dpgeo.on_cpu.is_backend", lambda: False),
  ],
  ids=lambda change: next(iter(change)),
)
def test_steps_that_may_round_otherwise_get_fresh_secrets(
  tiny_gpt2, broken, monkeypatch, capsys, change
):
  stored = secrets_of(tiny_gpt2, broken, monkeypatch, **{"train.eval_every": 1})
  assert "fresh" not in capsys.readouterr().err
  if isinstance(change, tuple):
    monkeypatch.setattr(*change)
    change = {}
  copies = [secrets_of(tiny_gpt2, broken, monkeypatch, **change) for _ in range(2)]
  assert len(stored.union(*copies)) == 6
  assert "fresh batches and noise" in capsys.readouterr().err


def test_two_copies_finished_under_other_settings_differ_by_noise(
  tiny_gpt2, runs, broken
):
  config = tiny_config(tiny_gpt2, **SETTINGS, **{"train.microbatch_size": 3})
  results = training.train(config, broken)
  found, first = (flat(load_file(run / WEIGHTS)) for run in (broken, runs[0]))
  assert norm(found - first) > 0.01 * norm(first)
  assert results["epsilon"] == read_json(runs[0] / "results.json")["epsilon"]


def test_resuming_under_another_generator_is_refused(tiny_gpt2, broken):
  with (
    jax.threefry_partitionable(False),
    pytest.raises(
      dpgeo.UsageError, match="random generator of JAX or NumPy has changed"
    ),
  ):
    training.train(tiny_config(tiny_gpt2, **SETTINGS), broken)


def flip_a_bit(path):
  content = bytearray(path.read_bytes())
  content[len(content) // 2] ^= 1
  path.write_bytes(content)


def test_any_damage_to_any_file_is_noticed(broken):
  folder = broken / "private" / "checkpoints"
  paths = [p for p in (folder / "2").rglob("*") if p.is_file() and p.stat().st_size]
  assert len(paths) > 4
  for path in paths:
    whole = path.read_bytes()
    for damage in (flip_a_bit, lambda p: p.write_bytes(b""), Path.unlink):
      damage(path)
      assert Checkpoints(folder).newest() == 0
      path.write_bytes(whole)
  (folder / "2" / ".DS_Store").touch()
  assert Checkpoints(folder).newest() == 2


def test_a_damaged_checkpoint_is_kept_and_the_one_before_gives_the_same_run(
  tiny_gpt2, runs, broken, capsys
):
  flip_a_bit(broken / "private" / "checkpoints" / "2" / "notes.json")
  training.train(tiny_config(tiny_gpt2, **SETTINGS), broken)
  assert "step 2 is damaged.\nResuming after step 0" in capsys.readouterr().err
  assert_same_outputs(broken, runs[0])
  assert list(broken.glob("private/checkpoints/damaged-*/2/notes.json"))


def test_without_a_whole_checkpoint_no_new_noise_is_drawn(tiny_gpt2, broken):
  for path in broken.glob("private/checkpoints/*/state"):
    shutil.rmtree(path)
  before = contents(broken)
  with pytest.raises(dpgeo.UsageError, match=r"No checkpoint in .* is whole"):
    training.train(tiny_config(tiny_gpt2, **SETTINGS), broken)
  assert contents(broken) == before


def test_sigterm_saves_and_exits(tiny_gpt2, runs, broken, monkeypatch):
  config, evaluate = tiny_config(tiny_gpt2, **SETTINGS), Loop.evaluate
  config.train.checkpoint_every, handler = 0, signal.getsignal(signal.SIGTERM)

  def evaluate_and_signal(self, state):  # After step 3.
    evaluate(self, state)
    signal.raise_signal(signal.SIGTERM)

  with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
    patch.setattr(Loop, "evaluate", evaluate_and_signal)
    training.train(config, broken)
  assert signal.getsignal(signal.SIGTERM) == handler
  assert Checkpoints(broken / "private" / "checkpoints").newest() == 4
  training.train(config, broken)
  assert_same_outputs(broken, runs[0])


@pytest.mark.parametrize(
  ("owner", "name"), [(Checkpoints, "save"), (running, "write_release")]
)
def test_a_disk_that_fills_loses_nothing(
  tiny_gpt2, runs, broken, monkeypatch, owner, name
):
  write, limits = getattr(owner, name), resource.getrlimit(resource.RLIMIT_FSIZE)

  def without_room(*arguments):
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
      write(*arguments)
    finally:
      resource.setrlimit(resource.RLIMIT_FSIZE, limits)

  config = tiny_config(tiny_gpt2, **SETTINGS)
  with monkeypatch.context() as patch, pytest.raises(dpgeo.UsageError, match="is full"):
    patch.setattr(owner, name, without_room)
    training.train(config, broken)
  assert not (broken / "release").exists()
  assert not list(broken.rglob("*partial"))
  training.train(config, broken)
  assert_same_outputs(broken, runs[0])


def test_a_write_that_outlasts_a_failed_save_is_removed(tmp_path, monkeypatch):
  late = [tmp_path / "partial" / "state"] * 2

  def fail(*_):
    raise OSError("no room")

  monkeypatch.setattr(Checkpoints, "_write", fail)
  monkeypatch.setattr("time.sleep", lambda _: late and late.pop().mkdir(parents=True))
  with pytest.raises(OSError, match="no room"):
    Checkpoints(tmp_path).save(1, {}, {})
  assert (late, list(tmp_path.iterdir())) == ([], [])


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
