"""Tiny runs of the real trainer."""

import contextlib
import json
import shutil

import pytest

from dpgeo import training
from dpgeo.training.run import Run


def tiny_config(model, **overrides):
  config = training.default_config()
  settings = {
    "model.name": str(model),
    "data.max_length": 64,
    "data.max_eval_records": 8,
    "privacy.lot_size": 16,
    "optimizer.learning_rate": 0.01,
    "train.steps": 6,
    "train.checkpoint_every": 2,
    "train.eval_every": 3,
  }
  config.update_from_flattened_dict(settings | overrides)
  return config


@contextlib.contextmanager
def copying(run, to, *, after):
  """A run in this block leaves a copy of its folder as it stood `after` that step."""
  save = Run.save

  def save_and_copy(self, step, state):
    save(self, step, state)
    if step == after:
      shutil.copytree(run, to)

  with pytest.MonkeyPatch.context() as patch:
    patch.setattr(Run, "save", save_and_copy)
    yield


def read_json(path):
  def refuse(constant):
    raise ValueError(f"{constant} is not JSON")

  return json.loads(path.read_text(encoding="utf-8"), parse_constant=refuse)


def contents(folder):
  return {
    p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()
  }
