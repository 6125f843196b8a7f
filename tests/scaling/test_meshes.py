"""Any mesh gives one device's results, and holds and sends what it should."""

import functools
import re

import jax
import numpy as np
import pytest

import dpgeo
from dpgeo import models
from dpgeo.data.tokens import Corpus, Tokens
from dpgeo.evaluation.nll import held_out_nll
from dpgeo.privacy.ledger import find_bands
from dpgeo.speed.traffic import collectives
from dpgeo.tasks.text.microbatching import count_bytes
from tests.helpers import KEY, assert_close, flat, looped_clipped_sum, make_plan, norm
from tests.scaling.small import ALL, CLIP_NORM, LOT, lot, mesh_of, model_on, trainer
from tests.training import own_models

MIXED, KINDS = (2, 2, 2), [(4, 1, 1), (1, 4, 1), (1, 1, 4)]
MORE = [(8, 1, 1), (1, 8, 1), (1, 1, 8), (1, 2, 2)]


def cases():
  for name in ALL:
    for shape in [MIXED, *KINDS, *MORE]:
      usual = shape == MIXED or (name, shape) in (
        ("dp_muon", KINDS[1]),
        ("prism", KINDS[0]),
      )
      marks = () if usual else pytest.mark.exhaustive
      yield pytest.param(name, shape, marks=marks, id=f"{name}-{shape}")


@functools.cache
def change(name, shape, bands=1):
  step, state, base = trainer(name, mesh_of(shape), bands=bands)
  before = flat(state.params)
  for drawn in (7, 0, 19, 1):
    state, diagnostics = step(state, base, *lot(drawn), 1.0)
    assert diagnostics.examples == drawn
  assert dpgeo.spent(state.optimizer).steps == 4
  return flat(state.trained()[0]) - before


@pytest.mark.parametrize(("name", "shape"), list(cases()))
def test_noisy_steps_equal_those_of_one_device(name, shape):
  assert_close(change(name, shape), change(name, (1, 1, 1)), 2e-4)


@pytest.mark.parametrize("name", ["dp_sgd", "prism"])
def test_banded_steps_equal_those_of_one_device(name):
  assert_close(change(name, MIXED, 3), change(name, (1, 1, 1), 3), 2e-4)


@pytest.mark.parametrize("adapters", [False, True])
def test_past_noise_is_one_copy_fewer_than_the_bands_and_is_sharded_alike(adapters):
  _, state, _ = trainer("dp_sgd", mesh_of(MIXED), adapters, bands=4)
  past = find_bands(state.optimizer).past_noise
  assert count_bytes(past) == 3 * count_bytes(state.params)
  for noise, weight in zip(*map(jax.tree.leaves, (past, state.params)), strict=True):
    assert noise.sharding.spec[1:] == weight.sharding.spec[:]


@pytest.mark.parametrize("adapters", [False, True])
@pytest.mark.parametrize(
  "shape",
  [MIXED, *(pytest.param(s, marks=pytest.mark.exhaustive) for s in KINDS + MORE)],
)
def test_one_record_moves_the_sum_by_the_clip_norm(shape, adapters):
  step, state, base = trainer("dp_sgd", mesh_of(shape), adapters)
  batch, mask = lot(19)

  def after(mask):
    own = jax.tree.map(jax.numpy.copy, state)
    return flat(step(own, base, batch, mask, LOT)[0].params)

  for row in np.flatnonzero(mask)[[0, 9, 18]]:
    moved = norm(after(mask) - after(mask & (np.arange(len(mask)) != row)))
    assert 0.99 <= moved / (0.01 * CLIP_NORM / LOT) <= 1.001


@pytest.mark.parametrize(
  ("name", "shape"), [("dp_adam", (4, 1, 1)), ("dp_adamw", (2, 2, 1))]
)
def test_replicated_weights_sums_cross_once_a_lot(name, shape):
  step, state, base = trainer(name, mesh_of(shape))
  program = step.lower(state, base, *lot(7), 1.0).compile().as_text()
  sums = [c for c in collectives(program) if "reduce" in c.kind]
  trained = 4 * sum(x.size for x in jax.tree.leaves(state.params))
  assert sum(c.bytes for c in sums if c.in_microbatch) < 100
  assert 0.4 * trained <= sum(c.bytes for c in sums) <= 1.6 * trained


def test_sharded_state_stays_sharded_and_each_device_draws_only_its_noise():
  whole = count_bytes(trainer("dp_adam", None)[1])
  step, state, base = trainer("dp_adam", mesh_of((1, 4, 1)), key=KEY)
  compiled = step.lower(state, base, *lot(7), 1.0).compile()
  after, _ = compiled(state, base, *lot(7), 1.0)
  assert count_bytes(after) < 0.27 * whole
  program = compiled.as_text()  # The embedding is 128 × 16, and its shard 128 × 4.
  assert "u32[1,128,4]" in program
  assert "u32[1,128,16]" not in program


def test_sharded_blocks_are_gathered_as_they_are_used():
  step, state, base = trainer("dp_adamw", mesh_of((1, 4, 1)))
  program = step.lower(state, base, *lot(7), 1.0).compile().as_text()
  loops, _, once = program.partition("\nENTRY")
  gather = r"all-gather\(.*jit\(apply\)"
  assert re.search(gather, loops)
  assert not re.search(gather, once)


def test_newton_schulz_is_shared_out_by_layer():
  tx, momentum = dpgeo.scale_by_newton_schulz(), np.ones((8, 24, 32), np.float32)

  def work():
    compiled = jax.jit(lambda m: tx.update(m, ())[0]).lower(momentum).compile()
    return compiled.cost_analysis()["flops"]

  alone = work()
  with jax.set_mesh(mesh_of(MIXED)):
    assert work() == pytest.approx(alone / 8, rel=0.05)


@pytest.mark.parametrize("shape", [MIXED, (3, 1, 1)])
def test_evaluation_and_decoding(shape):
  alone, spread = (model_on(mesh, True) for mesh in (None, mesh_of(shape)))
  ids, ends = np.arange(1, 51, dtype=np.int32), np.array([0, 9, 20, 24, 37, 50])
  corpus = Corpus(Tokens(ids, ids % 3 == 0), ends, 16, 0)
  found, expected = (held_out_nll(model, corpus, 2) for model in (spread, alone))
  assert found == pytest.approx(expected, rel=1e-5)
  prompts = [[1, 2, 3], [4], [5, 6, 7, 8], [9, 9], [3]]
  decoding = models.Decoding(max_new_tokens=5, beams=2)
  found, expected = (models.generate(m, prompts, decoding) for m in (spread, alone))
  assert found == expected


def test_weights_load_into_their_shards(tiny_gpt2):
  alone = models.load_pretrained(tiny_gpt2).model
  spread = models.load_pretrained(tiny_gpt2, mesh=mesh_of((1, 4, 2))).model
  assert_close(spread, alone, 0)
  matrices = [x for x in jax.tree.leaves(spread) if x.ndim == 2]
  assert all(x.addressable_shards[0].data.size == x.size / 8 for x in matrices)


def test_meshes_that_cannot_be_are_refused():
  assert models.make_mesh() is None
  with pytest.raises(dpgeo.UsageError, match=r"3 × 4 × 1 = 12, but JAX has 8"):
    models.make_mesh(data=3, fsdp=4)
  with pytest.raises(dpgeo.UsageError, match="make_mesh"):
    model_on(jax.make_mesh((2,), ("x",)))
  state = dpgeo.privatize(make_plan(), clip_norm=1.0).init(np.ones(2))
  summed = dpgeo.clipped_sum(jax.numpy.vdot, replica_axes="data")
  with pytest.raises(dpgeo.UsageError, match=r"jax\.set_mesh"):
    summed(np.ones(2), state, np.ones((3, 2)))


@pytest.mark.parametrize(
  "axes",
  [
    {"replica_axes": "data"},
    {"shard_axes": "fsdp"},
    {"replica_axes": "data", "shard_axes": "fsdp"},
    {},
  ],
)
def test_a_convolution_is_clipped_on_a_mesh_as_in_a_loop(axes):
  """XLA's own partitioning of its per-example gradients gives wrong values."""
  task = own_models.make_task("linen")
  batch = jax.tree.map(lambda x: x[:32], task.data)
  state = dpgeo.dp_sgd(1.0, own_models.PLAN, clip_norm=1.0).init(task.params)
  summed = jax.jit(dpgeo.clipped_sum(task.loss, microbatch_size=4, **axes))
  with jax.set_mesh(mesh_of((2, 2, 2))):
    found = summed(task.params, state, jax.device_put(batch, jax.P("data"))).total
  assert_close(found, looped_clipped_sum(task.loss, task.params, batch, 1.0), 1e-4)
