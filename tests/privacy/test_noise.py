import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

import dpgeo
from dpgeo.privacy import randomness
from dpgeo.privacy.ledger import find_mechanism
from tests.helpers import (
  BASELINES,
  KEY,
  OPTIMIZERS,
  SECRET_KEY,
  first_update,
  flat,
  gradients_like,
  make_plan,
  mixed_params,
  run,
)

PARAMS = {
  "a": jnp.zeros((200, 200)),
  "b": jnp.zeros((200, 200)),
  "c": jnp.zeros(40_000),
}
EMPTY = gradients_like(PARAMS, 0)


either_key = pytest.mark.parametrize("key", [KEY, SECRET_KEY], ids=["jax", "chacha"])


@either_key
@pytest.mark.parametrize("clipping", ["global", "per_matrix"])
def test_noise_is_gaussian_at_sigma_times_the_whole_bound(clipping, key):
  tx = dpgeo.privatize(
    make_plan(1.5, lot_size=4), clip_norm=2, key=key, clipping=clipping
  )
  noise = flat(run(tx, PARAMS, [EMPTY] * 4)[0]) / 2  # The sum of four steps.
  assert noise.std() == pytest.approx(1.5 * 2 / 4, rel=0.01)
  assert stats.kstest(noise, stats.norm(0, 0.75).cdf).pvalue > 0.01


@either_key
def test_noise_is_new_for_each_step_and_leaf_and_an_empty_lot_counts(key):
  tx = dpgeo.privatize(make_plan(1.0), clip_norm=1, key=key)
  first, state = tx.update(EMPTY, tx.init(PARAMS))
  second, state = tx.update(EMPTY, state)
  draws = [x.ravel() for x in jax.tree.leaves((first, second))]
  assert np.abs(np.corrcoef(draws) - np.eye(6)).max() < 0.02
  assert dpgeo.spent(state).steps == 2


@pytest.mark.parametrize("drawn", [1, 7])
def test_dp_sgd_divides_by_the_expected_lot_size(drawn):
  tx = dpgeo.dp_sgd(0.5, make_plan(lot_size=4), clip_norm=1)
  update = first_update(tx, jnp.zeros(1), jnp.full((drawn, 1), 3.0))
  assert update == pytest.approx(-0.5 * drawn / 4)


def test_bfloat16_gradients_get_float32_noise():
  params, grads = optax.tree.cast((PARAMS, gradients_like(PARAMS, 1)), jnp.bfloat16)
  noise = first_update(
    dpgeo.privatize(make_plan(1.0), clip_norm=1, key=KEY), params, grads
  )
  assert noise["a"].dtype == jnp.float32
  assert len(np.unique(flat(noise))) > 70_000
  assert np.abs(flat(noise)).max() > 3.5


@pytest.mark.parametrize("name", OPTIMIZERS + BASELINES)
def test_state_and_updates_are_float32_for_bfloat16_parameters(name):
  params = optax.tree.cast(jax.tree.map(jnp.asarray, mixed_params()), jnp.bfloat16)
  grads = jax.tree.map(lambda x: x[None], params)
  tx = getattr(dpgeo, name)(0.1, make_plan(1.0), clip_norm=1.0)
  state = tx.init(params)
  arrays = jax.tree.leaves((state, jax.eval_shape(tx.update, grads, state, params)))
  assert {x.dtype.name for x in arrays} == {"float32", "int32", "uint32", "bool"}


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_each_init_takes_a_whole_new_secret(wrap):
  init = wrap(dpgeo.privatize(make_plan(1.0), clip_norm=1).init)
  secrets = np.array([find_mechanism(init(jnp.zeros(1)))[1].secret for _ in range(8)])
  assert len(np.unique(secrets)) == 64  # All eight words vary.


def test_a_key_repeats_the_noise_and_its_streams_differ():
  tx = dpgeo.privatize(make_plan(1.0), clip_norm=1, key=KEY)
  first, second = (flat(first_update(tx, PARAMS, EMPTY)) for _ in range(2))
  np.testing.assert_array_equal(first, second)
  assert (
    len(np.unique([randomness.new_secret(KEY, s) for s in randomness.Stream])) == 10
  )


def test_every_word_of_a_secret_key_matters_and_its_streams_differ():
  keys = [SECRET_KEY, *(SECRET_KEY ^ np.eye(8, dtype=np.uint32))]
  secrets = [randomness.new_secret(k, s) for k in keys for s in randomness.Stream]
  assert len(np.unique(secrets)) == 9 * 5 * 8
  assert len(np.unique([dpgeo.secret_key(), dpgeo.secret_key()])) == 16


def test_a_secret_key_is_the_operating_system_s_bytes(monkeypatch):
  monkeypatch.setattr("secrets.token_bytes", lambda count: bytes(range(count)))
  assert np.asarray(dpgeo.secret_key()).tobytes() == bytes(range(32))


@pytest.mark.parametrize(
  ("make", "generator"),
  [
    (lambda: None, "chacha20"),
    (dpgeo.secret_key, "chacha20"),
    (dpgeo.shared_key, "threefry2x32"),
    (lambda: jax.random.PRNGKey(0), "threefry2x32"),
  ],
)
def test_the_report_names_the_generator(make, generator):
  state = dpgeo.dp_muon_bc(0.1, make_plan(1.0), clip_norm=1, key=make()).init(PARAMS)
  for own in (state, dpgeo.fresh_noise(state)):
    assert dpgeo.privacy_report(own)["generator"] == generator


def test_a_jax_key_gives_the_noise_and_the_lots_that_it_gave_in_format_1():
  plan = make_plan(1.0, lot_size=4)
  tx = dpgeo.privatize(plan, clip_norm=1, key=jax.random.key(7))
  noise = first_update(tx, jnp.zeros(3), jnp.zeros((0, 3)))
  np.testing.assert_allclose(noise, [0.2104285, 0.1441445, -0.003445035], rtol=1e-5)
  lot, mask = next(dpgeo.poisson_lots(plan, np.arange(1000), key=jax.random.key(7)))
  assert lot[mask].tolist() == [30, 455, 645, 759, 406, 440]


@either_key
def test_fresh_noise_is_independent_and_keeps_the_count(key):
  tx = dpgeo.privatize(make_plan(1.0), clip_norm=1, key=key)
  _, state = tx.update(EMPTY, tx.init(PARAMS))
  states = [state, dpgeo.fresh_noise(state), dpgeo.fresh_noise(state)]
  draws = [flat(tx.update(EMPTY, own)[0]) for own in states]
  assert np.abs(np.corrcoef(draws) - np.eye(3)).max() < 0.02
  assert dpgeo.spent(states[1]) == dpgeo.spent(state)
  with pytest.raises(dpgeo.UsageError, match="no privacy mechanism"):
    dpgeo.fresh_noise({"secret": SECRET_KEY})


def test_a_state_with_a_64_bit_secret_is_restored_with_its_stream(tmp_path):
  import orbax.checkpoint as ocp

  old, new = (
    dpgeo.dp_adam(0.1, make_plan(1.0), clip_norm=1, key=k) for k in (KEY, None)
  )
  state = old.init(PARAMS)
  orbax = ocp.Checkpointer(ocp.StandardCheckpointHandler())
  orbax.save(tmp_path / "state", jax.tree.leaves(state))
  like = dpgeo.dp_adam(0.1, make_plan(1.0), clip_norm=1, key=dpgeo.shared_key())
  leaves, structure = jax.tree.flatten(like.init(PARAMS))
  by_orbax = jax.tree.unflatten(structure, orbax.restore(tmp_path / "state", leaves))
  expected = flat(old.update(EMPTY, state, PARAMS)[0])
  for restored in (pickle.loads(pickle.dumps(state)), by_orbax):
    np.testing.assert_array_equal(
      flat(new.update(EMPTY, restored, PARAMS)[0]), expected
    )


def test_printing_a_state_hides_its_secret():
  state = dpgeo.dp_adam(0.1, make_plan(1.0), clip_norm=1).init(jnp.zeros(1))
  assert str(int(find_mechanism(state)[1].secret[0])) not in repr(state)


def test_add_noise_takes_only_a_sum_clipped_to_its_bound():
  noise = dpgeo.add_noise(make_plan(1.0), clip_norm=1)
  with pytest.raises(dpgeo.UsageError, match="takes a ClippedSum"):
    first_update(noise, PARAMS, PARAMS)
  with pytest.raises(dpgeo.UsageError, match=r"clipped to 2.*clip_norm=1"):
    first_update(optax.chain(dpgeo.clip_and_sum(2), noise), PARAMS, EMPTY)


def test_without_privacy_or_clipping_the_update_is_the_plain_gradient():
  tx = dpgeo.dp_sgd(1.0, make_plan(lot_size=2), clip_norm=np.inf)
  assert first_update(tx, jnp.zeros(1), jnp.array([[1e6], [3e6]])) == -2e6


@pytest.mark.parametrize("static_args", [(), ("clip_norm",)])
def test_inject_hyperparams_points_to_static_args(static_args):
  factory = optax.inject_hyperparams(dpgeo.dp_adam, static_args=static_args)
  with pytest.raises(dpgeo.UsageError, match="static_args"):
    state = factory(0.1, make_plan(1.0), clip_norm=1.0, key=KEY).init(PARAMS)
    dpgeo.clipped_sum(lambda *_: 0.0)(PARAMS, state, np.zeros(3))


@pytest.mark.parametrize("name", OPTIMIZERS + BASELINES)
def test_inject_hyperparams_works_with_static_args(name):
  factory, params = getattr(dpgeo, name), mixed_params()
  lots = [gradients_like(params, 2)]
  injecting = optax.inject_hyperparams(factory, static_args=("clip_norm", "key"))
  (found, state), (expected, _) = (
    run(make(0.1, make_plan(1.0), clip_norm=1.0, key=KEY), params, lots)
    for make in (injecting, factory)
  )
  np.testing.assert_allclose(flat(found), flat(expected), atol=1e-4)
  assert "key" not in state.hyperparams
  assert dpgeo.spent(state).steps == 1


def test_each_member_of_a_vmapped_ensemble_gets_its_own_secret():
  states = jax.vmap(dpgeo.dp_sgd(1.0, make_plan(1.0), clip_norm=1).init)(
    jnp.zeros((4, 3))
  )
  assert len(np.unique(find_mechanism(states)[1].secret)) == 32


def test_processes_that_would_each_draw_a_secret_or_feed_a_lot_are_refused(monkeypatch):
  monkeypatch.setattr(jax, "process_count", lambda: 2)
  with pytest.raises(dpgeo.UsageError, match="2 processes"):
    dpgeo.privatize(make_plan(1.0), clip_norm=1).init(jnp.zeros(3))
  for key in (None, KEY):
    with pytest.raises(dpgeo.UsageError, match="2 processes"):
      dpgeo.poisson_lots(make_plan(1.0), np.zeros(1000), key=key)


def test_hyperparameters_injected_as_bfloat16_are_refused():
  factory = optax.inject_hyperparams(dpgeo.dp_adam, static_args="clip_norm")
  with pytest.raises(dpgeo.UsageError, match="hyperparam_dtype"):
    factory(0.1, make_plan(1.0), clip_norm=1.0).init(jnp.zeros(2, jnp.bfloat16))
