"""Tiny runs of the real trainer."""

import json

from dpgeo import training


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


def read_json(path):
  def refuse(constant):
    raise ValueError(f"{constant} is not JSON")

  return json.loads(path.read_text(encoding="utf-8"), parse_constant=refuse)


def contents(folder):
  return {
    p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()
  }
