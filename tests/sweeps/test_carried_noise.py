"""The experiment that carries banded noise along with PRISM's frame."""

import runpy
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import dpgeo
from dpgeo.geometry.fixed_rank import Pair, frame
from tests.helpers import make_plan

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "carried_noise.py"
WAYS, carried, carrying = map(
  runpy.run_path(str(SCRIPT)).get, ("WAYS", "carried", "carrying")
)


def pair(seed):
  rng = np.random.default_rng(seed)
  return Pair(*(rng.normal(size=(rows, 3)).astype("f4") for rows in (9, 7)))


def as_matrix(factors, noise):
  at = frame(factors)
  return noise.a @ at.q_b.T + at.q_a @ noise.b.T


@pytest.mark.parametrize("way", ["turned", "projected"])
def test_a_change_of_gauge_leaves_the_noise_in_the_weights_as_it_was(way):
  old, noise, gauge = pair(0), pair(1), pair(2).a[:3]
  new = Pair(old.a @ gauge, old.b @ np.linalg.inv(gauge).T)
  before = as_matrix(old, noise)
  assert np.abs(as_matrix(new, noise) - before).max() > 0.1
  after = as_matrix(new, carried(WAYS[way], old, new, noise))
  np.testing.assert_allclose(after, before, atol=1e-4)


def test_the_optimizer_carries_each_row_of_its_past_noise():
  plan, (a, b) = make_plan(bands=3, noise_multiplier=1.0), pair(0)
  params, grads = {"lora_a": a, "lora_b": b.T}, {"lora_a": a[None], "lora_b": b.T[None]}

  def step(factory):
    tx = factory(0.5, plan, clip_norm=1.0, key=jax.random.key(0))
    updates, state = jax.jit(tx.update)(grads, tx.init(params), params)
    past = optax.tree.get(state, "past_noise")
    moved = optax.apply_updates(params, updates)
    return [Pair(x["lora_a"], x["lora_b"].mT) for x in (moved, past)]

  (new, kept), way = step(dpgeo.prism_muon), WAYS["projected"]
  _, found = step(carrying(dpgeo.prism_muon, way))
  expected = jax.vmap(lambda row: carried(way, pair(0), new, row))(kept)
  for x, y, unmoved in zip(found, expected, kept, strict=True):
    np.testing.assert_allclose(x, y, atol=1e-4)
    assert np.abs(x - unmoved).max() > 0.01
