"""The arithmetic behind the estimates of time. No test reads a clock."""

import io
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from flax import nnx
from tqdm import tqdm

from dpgeo import models
from dpgeo.data.buckets import Bucket
from dpgeo.settings.config import read
from dpgeo.tasks.language import duration
from dpgeo.tasks.language.job import Job
from dpgeo.tasks.text import timing
from dpgeo.tasks.text.microbatching import Microbatch
from dpgeo.tasks.text.work import Work, expected_slots
from dpgeo.training import progress
from tests.training.runs import tiny_config


@pytest.mark.parametrize("gated", [False, True])
def test_the_count_of_operations_is_near_xla_s(gated):
  sizes = {"width": 256, "heads": 4, "kv_heads": 2, "head_dim": 64, "mlp_width": 1024}
  config = models.DecoderConfig(
    vocab_size=1024, max_length=64, layers=2, gated_mlp=gated, **sizes
  )
  model = nnx.eval_shape(lambda: models.Decoder(config, rngs=None))

  def total(model):
    return (model(np.zeros(64, np.int32)) ** 2).sum()

  for passes, function in ((1, total), (3, jax.grad(total))):
    counted = jax.jit(function).lower(model).cost_analysis()["flops"]
    assert Work(config, passes).of(64, 64) == pytest.approx(counted, rel=0.03)


@pytest.mark.parametrize(
  ("units", "rate", "size"), [(5000, 0.01, 8), (7, 0.02, 4), (9, 1, 4)]
)
def test_the_slots_in_a_lot(units, rate, size):
  drawn = np.random.default_rng(0).binomial(units, rate, 200_000)
  simulated = (size * np.ceil(drawn / size)).mean()
  assert expected_slots(units, rate, size) == pytest.approx(simulated, rel=0.02)


def test_a_run_is_its_steps_and_its_evaluations(tiny_gpt2):
  config = tiny_config(tiny_gpt2, **{"privacy.accountant": "rdp", "train.steps": 7})
  job = Job.prepare(read(config), None, 0)
  model, microbatches = (
    job.outline.pretrained.model.config,
    [Microbatch(Bucket(64, 64), 1)],
  )
  found = duration.estimate(job, microbatches, duration.Pace(2, 1e-6, 5))
  lot = 16 * Work(model, 3).of(64, 64)
  held_out = Work(model, 1).of(64, job.held_out.targets[1:]).sum()
  assert found == pytest.approx((5, 7 * (2 + 1e-6 * lot), 4e-6 * held_out))


def test_a_slow_first_microbatch_is_not_timed(monkeypatch):
  now, once = 0.0, [2.5]

  def step(state, frozen, lot, mask, rate):
    nonlocal now
    now += 0.5 + 2 * (mask.sum() // 8) + (once.pop() if once and mask.any() else 0)
    return state, None

  monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: now))
  units = SimpleNamespace(batch=lambda *lot_and_mask: lot_and_mask)
  assert timing.step_and_microbatch(step, (), (), units, np.ones(64), 8) == (0.5, 2)


def test_the_bar_s_estimate_leaves_out_the_step_that_compiles():
  bar = tqdm(total=11, file=io.StringIO())
  progress.show_step(bar, "ε", [180.0])
  assert bar.postfix == "ε"
  progress.show_step(bar, "ε", [180.0, 182.0])
  assert (bar.n, bar.postfix) == (2, "ε, 00:18 left")
