"""The tables' configs have the papers' settings, and trace at Gemma's full shapes."""

import functools
import importlib
import json
import math

import jax
import numpy as np
import pytest

import dpgeo
from dpgeo.configs import muon_e2e
from dpgeo.data.buckets import Bucket
from dpgeo.data.tokens import Tokens
from dpgeo.privacy.sampler import padded_rows
from dpgeo.settings import defaults
from dpgeo.settings.config import read
from dpgeo.settings.recipe import Recipe
from dpgeo.sweeps.manifest import cell_configs
from dpgeo.tasks.language import build
from dpgeo.tasks.language.step import initial_state, make_step
from dpgeo.tasks.text import weights
from dpgeo.tasks.text.microbatching import Microbatch
from tests.helpers import make_plan

TABLES = ["muon_e2e", "muon_dart", "prism_main", "prism_ranks", "prism_backbones"]
SIZES = (
  "hidden_size",
  "intermediate_size",
  "num_hidden_layers",
  "num_attention_heads",
  "num_key_value_heads",
  "vocab_size",
)
# The text models' sizes, and their published numbers of weights.
GEMMA = {
  "google/gemma-3-4b-pt": ((2560, 10240, 34, 8, 4, 262_144), 3_880_099_328),
  "google/gemma-2-9b": ((3584, 14336, 42, 16, 8, 256_000), 9_241_705_984),
  "google/gemma-3-12b-pt": ((3840, 15360, 48, 16, 8, 262_144), 11_765_788_416),
}


def cells(table, size="paper"):
  module = importlib.import_module(f"dpgeo.configs.{table}")
  return cell_configs(module.get_config(size), module.sweep(size))


@pytest.mark.parametrize("table", TABLES)
def test_each_size_is_valid_and_the_smaller_ones_need_no_gemma(table):
  for size in ("paper", "gpu", "smoke"):
    for config in cells(table, size).values():
      Recipe.of(config, make_plan())
      assert (config.model.name in GEMMA) == (size == "paper" and "prism" in table)
  with pytest.raises(dpgeo.UsageError, match="Did you mean 'smoke'"):
    cells(table, "smok")


def test_the_long_e2e_runs_are_short_ones_made_longer():
  short = cells("muon_e2e", "distil") | cells("muon_e2e", "bands")
  best, plain, banded, control = cells("muon_e2e", "best").values()
  assert read(muon_e2e.get_config("best")) == best
  for long, name in ((best, "dp-muon-bands"), (plain, "prism_muon")):
    Recipe.of(long, make_plan(bands=long.privacy.bands))
    assert (long.privacy.epsilon, long.privacy.delta) == (8, 8e-6)
    assert long == short[f"method={name}"].replace(
      {
        "optimizer.learning_rate": long.optimizer.learning_rate,
        "privacy.lot_size": 384,
        "train.steps": 168,
        "train.eval_every": 28,
        "train.checkpoint_every": 28,
      }
    )

  resolved, plan = defaults.planned(banded, 42_061, lambda: 1)
  rate = defaults.for_bands(plain.optimizer.learning_rate, plan, resolved)
  assert control == plain.replace({"optimizer.learning_rate": rate})
  assert banded == control.replace({"privacy.bands": 16})


def test_the_rows_with_bands_differ_from_their_twins_in_nothing_else():
  twins, rows = cells("muon_e2e", "distil"), cells("muon_e2e", "bands")
  assert len(rows) == 5
  for name, banded in rows.items():
    plain = twins[name.removesuffix("-bands")]
    Recipe.of(banded, make_plan(bands=banded.privacy.bands))
    assert banded.privacy.bands > 1
    assert banded.replace({"privacy.bands": 1}) == plain


def test_the_papers_set_ups():
  for table, records, epochs in (("muon_e2e", 42_061, 10), ("muon_dart", 62_659, 15)):
    for config in cells(table).values():
      assert (config.privacy.epsilon, config.privacy.lot_size) == (8, 1024)
      assert config.train.steps * 1024 / records == pytest.approx(epochs, abs=0.03)
  main = cells("prism_main")
  assert len(main) == 3 * 7 * 2
  assert {
    (c.data.task, c.train.steps, c.data.max_length, c.optimizer.learning_rate)
    for c in main.values()
  } == {("glue8", 500, 384, 2e-4), ("math", 300, 256, 3e-4)}
  assert {(c.privacy.epsilon, c.privacy.clip_norm) for c in main.values()} == {
    (3, 1),
    (6, 1),
    (math.inf, math.inf),
  }
  assert {c.lora.rank for c in cells("prism_ranks").values()} == {8, 16, 32}


@functools.cache
def gemma_cells():
  return {name: c for table in TABLES[2:] for name, c in cells(table).items()}


# Every backbone, rank, optimizer, task and privacy level.
TRACED = [
  "privacy=epsilon-6,method=prism/glue8",
  "privacy=epsilon-6,method=ffa/math",
  "privacy=epsilon-3,method=lora-rite/math",
  "privacy=epsilon-3,method=lamb/glue8",
  "privacy=none,method=lora+/glue8",
  "rank=8,method=adamw-spectral-start/math",
  "rank=32,method=prism/math",
  "backbone=gemma-2-9b,method=prism/math",
  "backbone=gemma-3-12b,method=prism/math",
]


@pytest.mark.parametrize("name", TRACED)
def test_the_step_traces_at_full_shape(name, tmp_path):
  config = gemma_cells()[name]
  sizes, count = GEMMA[config.model.name]
  text = dict(zip(SIZES, sizes, strict=True), head_dim=256)
  if "gemma-2" in config.model.name:
    settings = {"model_type": "gemma2", **text}
  else:
    scaling = {"rope_type": "linear", "factor": 8.0}
    text |= {"model_type": "gemma3_text", "rope_scaling": scaling}
    settings = {"model_type": "gemma3", "text_config": text | {"sliding_window": 1024}}
  (tmp_path / "config.json").write_text(json.dumps(settings))
  config = config.replace({"model.name": str(tmp_path), "model.dtype": "bfloat16"})

  sigma = 0.5 * math.isfinite(config.privacy.epsilon)
  plan = make_plan(sigma, config.privacy.lot_size, config.train.steps, 10_000)
  recipe = Recipe.of(config, plan)

  def start(model):
    weights.adapt(config, model)
    return initial_state(model, recipe(1.0))

  state, base = jax.eval_shape(start, build.outline(config).model)
  assert sum(x.size for x in jax.tree.leaves(base)) == count
  width, mlp, layers, heads, kv_heads, _ = sizes
  sides = 5 * width + 256 * (heads + 2 * kv_heads) + 2 * mlp  # q, k, v, up and down.
  trained = sum(x.size for x in jax.tree.leaves(state.params))
  assert trained == layers * config.lora.rank * sides

  shape = padded_rows(plan), config.data.max_length
  batch = Tokens(np.zeros(shape, np.int32), np.zeros(shape, bool))
  step = make_step(recipe, (Microbatch(Bucket(shape[1], shape[1]), 4),))
  after, _ = jax.eval_shape(step, state, base, batch, np.zeros(shape[0], bool), 1.0)
  assert after == state
