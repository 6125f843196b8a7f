"""Banded noise, seen from outside: from an optimizer's updates and the batches."""

import dataclasses
import functools

import dp_accounting
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from scipy import stats

import dpgeo
from dpgeo.auditing import audit_gradients, shipped
from dpgeo.checks import Notice
from dpgeo.gradients.bypass import check_no_bypass
from dpgeo.optimizers import METHODS
from dpgeo.privacy import bands, levels, sampler, strategies
from dpgeo.privacy.ledger import find_bands
from dpgeo.transforms import probes
from tests.helpers import (
  KEY,
  SECRET_KEY,
  assert_close,
  flat,
  gradients_like,
  make_plan,
  mixed_params,
  normal,
)
from tests.privacy.test_strategies import lower

STEPS, BANDS, SIZE, CLIP_NORM = 14, 4, 100_000, 0.5
PLAN = dpgeo.PrivacyPlan.calibrate(
  num_examples=400, batch_size=40, steps=STEPS, epsilon=4, delta=1e-5, bands=BANDS
)
S = lower(PLAN.strategy, STEPS)
TAU = PLAN.noise_multiplier * CLIP_NORM / PLAN.lot_size
COVARIANCE = TAU**2 * np.linalg.inv(S.T @ S)  # Of S⁻¹Z.


def releases(key=SECRET_KEY, gradient=0.0, halfway=lambda state: state, plan=PLAN):
  """A row for each step of DP-SGD, as a mean gradient."""
  tx = dpgeo.dp_sgd(1.0, plan, clip_norm=CLIP_NORM, key=key)
  state, update, rows = tx.init(jnp.zeros(SIZE)), jax.jit(tx.update), []
  for step in range(STEPS):
    state = halfway(state) if step == STEPS // 2 else state
    row, state = update(jnp.full((1, SIZE), gradient), state, jnp.zeros(SIZE))
    rows.append(-np.asarray(row, np.float64))
  return np.array(rows)


def batches(plan=PLAN, key=SECRET_KEY, **options):
  """Whether each record is in each batch."""
  ids = np.arange(plan.num_examples)
  lots = dpgeo.poisson_lots(plan, ids, key=key, **options)
  return np.array([np.isin(ids, lot[mask]) for lot, mask in lots])


def shortest_wait(drawn):
  waits = (np.diff(np.flatnonzero(row)) for row in drawn.T)
  return int(np.concatenate([*waits]).min())


def observed_epsilon(noise, drawn):
  """From the estimated covariance, and dp-accounting alone."""
  factor = np.linalg.inv(np.linalg.cholesky(noise @ noise.T / SIZE))
  factor *= CLIP_NORM / PLAN.lot_size  # Now S/σ, if all is well.
  wait = shortest_wait(drawn)
  assert np.abs(np.tril(factor, -wait)).max() < 0.02 * factor.max(), "turns overlap"
  sigma = 1 / np.linalg.norm(factor, axis=0).max()
  turn = dp_accounting.PoissonSampledDpEvent(
    wait * PLAN.sampling_rate, dp_accounting.GaussianDpEvent(sigma)
  )
  ledger = dp_accounting.pld.PLDAccountant().compose(turn, -(-STEPS // wait))
  return ledger.get_epsilon(PLAN.delta)


def check_from_outside(noise, drawn):
  assert observed_epsilon(noise, drawn) == pytest.approx(4, rel=0.02), "another ε"
  error = np.abs(noise @ noise.T / SIZE - COVARIANCE).max() / COVARIANCE.max()
  assert error < 0.02, "another covariance"


@pytest.mark.parametrize("key", [SECRET_KEY, KEY])
def test_the_real_noise_and_batches_give_the_plan_s_epsilon(key):
  check_from_outside(releases(key), batches(key=key))


def test_the_noise_is_the_same_whatever_the_data():
  mean = 1e-3 / PLAN.lot_size
  assert np.abs(releases(gradient=1e-3) - mean - releases()).max() < 1e-4 * TAU


def test_fresh_noise_still_cancels_the_old():
  with pytest.warns(Notice, match="group_key="):
    noise = releases(halfway=dpgeo.fresh_noise)
  assert not np.allclose(noise[-1], releases()[-1])
  # Its new secret is not seeded, so this allows nine standard errors.
  assert np.abs(noise @ noise.T / SIZE - COVARIANCE).max() < 0.04 * COVARIANCE.max()


def test_a_plain_poisson_sampler_is_caught():
  plain = dataclasses.replace(PLAN, bands=1, strategy=())
  with pytest.raises(AssertionError, match="turns overlap"):
    check_from_outside(releases(), batches(plain))


def test_columns_that_are_not_normalized_are_caught(monkeypatch):
  monkeypatch.setattr(strategies, "checked", lambda strategy, _: strategy)
  faulty = dataclasses.replace(PLAN, strategy=np.divide(PLAN.strategy, S[0, 0]))
  with pytest.raises(AssertionError, match="another ε"):
    check_from_outside(releases(plan=faulty), batches())


def test_a_history_lost_on_resuming_is_caught():
  def forget(node):
    if not isinstance(node, bands.BandedState):
      return node
    return node._replace(past_noise=jnp.zeros_like(node.past_noise))

  def resumed(state):
    is_leaf = lambda x: isinstance(x, bands.BandedState)  # noqa: E731
    return jax.tree.map(forget, state, is_leaf=is_leaf)

  with pytest.raises(AssertionError, match="another covariance"):
    check_from_outside(releases(halfway=resumed), batches())


@pytest.mark.parametrize("key", [SECRET_KEY, KEY])
def test_groups_are_independent_draws_and_turns_are_poisson(key):
  plan = make_plan(lot_size=500, steps=400, num_examples=4000, bands=4)
  drawn = batches(plan, key).reshape(100, 4, 4000)
  member = drawn.any(axis=0)
  assert (member.sum(axis=0) == 1).all()
  groups = member.argmax(axis=0)
  assert stats.chisquare(np.bincount(groups)).pvalue > 1e-3
  for lag in (1, 4):  # Neither runs nor turns by position.
    pairs = np.bincount(4 * groups[lag:] + groups[:-lag], minlength=16)
    assert stats.chisquare(pairs).pvalue > 1e-3
  turns = drawn.sum(axis=(0, 1))
  assert turns.mean() == pytest.approx(50, rel=0.01)
  assert turns.var() == pytest.approx(25, rel=0.1)


def test_groups_are_secret_and_no_record_moves_another():
  plan = make_plan(lot_size=100, steps=4, num_examples=400, bands=4)
  assert not np.array_equal(batches(plan, None), batches(plan, None))
  more = dataclasses.replace(plan, num_examples=401)
  first, second = (sampler._groups(p, SECRET_KEY, 0) for p in (plan, more))
  np.testing.assert_array_equal(first, second[:400])


def test_a_continued_run_keeps_its_groups_or_is_refused():
  whole = batches()
  np.testing.assert_array_equal(batches(start=5), whole[5:])
  rest = batches(key=SECRET_KEY + 1, group_key=SECRET_KEY, start=5)
  assert not np.array_equal(rest, whole[5:])
  assert shortest_wait(np.concatenate([whole[:5], rest])) == BANDS
  with pytest.raises(dpgeo.UsageError, match="first key as key= or group_key="):
    batches(key=None, start=5)


def test_a_loop_that_draws_its_batches_anew_is_warned():
  with pytest.warns(Notice, match="dropped after 1 of 14"):
    next(dpgeo.poisson_lots(PLAN, np.zeros(400)))


def test_the_past_noise_is_sharded_from_the_start():
  mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
  params = jax.device_put(np.ones((8, 3), "f"), jax.NamedSharding(mesh, jax.P("x")))
  past = find_bands(dpgeo.privatize(PLAN, clip_norm=1.0).init(params)).past_noise
  assert past.sharding.shard_shape(past.shape) == (BANDS - 1, 4, 3)


@pytest.mark.parametrize(
  ("name", "options"),
  [
    ("dp_muon_bc", {}),
    ("dp_adam", {"subtract_noise": True}),
    ("prism", {}),
    ("prism_muon", {"bias_correction": True}),
  ],
)
def test_the_covariance_reaches_each_correction(name, options, monkeypatch):
  seen, params = [], mixed_params()
  for reader in ("in_buffer", "in_second_moment"):
    monkeypatch.setattr(
      levels, reader, lambda tau, *_: seen.append(tau) or jnp.ones(())
    )
  tx = getattr(dpgeo, name)(0.1, PLAN, clip_norm=CLIP_NORM, key=KEY, **options)
  jax.eval_shape(tx.update, gradients_like(params, 2), tx.init(params), params)
  (tau,) = seen
  np.testing.assert_allclose(tau.response, TAU * np.linalg.inv(S)[:, 0], atol=1e-12)


@pytest.mark.parametrize("name", METHODS)
def test_every_optimizer_takes_bands_through_the_mechanism_alone(name):
  params = mixed_params()
  tx = getattr(dpgeo, name)(0.1, PLAN, clip_norm=1.0, key=KEY)
  check_no_bypass(tx, state := tx.init(params), params)
  updates, state = jax.jit(tx.update)(gradients_like(params, 2), state, params)
  assert np.isfinite(flat(updates)).all() and dpgeo.spent(state).plan == PLAN
  past = find_bands(state).past_noise
  assert jax.tree.map(lambda x: x.shape, past) == jax.tree.map(
    lambda x: (BANDS - 1, *x.shape), params
  )
  assert "hidden" in repr(find_bands(state)) and "Array" not in repr(find_bands(state))


def test_an_optimizer_that_reads_the_past_noise_is_refused():
  honest = dpgeo.dp_sgd(1.0, PLAN, clip_norm=1.0)

  def update(total, state, params):
    updates, state = honest.update(total, state, params)
    return updates + find_bands(state).past_noise[0], state

  tx = optax.GradientTransformation(honest.init, update)
  with pytest.raises(dpgeo.UsageError, match="its past values"):
    check_no_bypass(tx, tx.init(jnp.ones(3)), jnp.ones(3))


@pytest.mark.parametrize(("stored", "built"), [(4, 1), (1, 4), (4, 2)])
def test_a_state_under_other_bands_sees_no_data(stored, built):
  make = lambda k: dpgeo.privatize(make_plan(bands=k), clip_norm=1.0)  # noqa: E731
  mean, state = make(built).update(np.ones((1, 3), "f"), make(stored).init(jnp.ones(3)))
  assert not mean.any()
  with pytest.raises(dpgeo.UsageError, match=f"bands={stored}"):
    dpgeo.spent(state)


@pytest.mark.parametrize(
  ("factory", "layer"),
  [
    (dpgeo.dp_sgd, functools.partial(nnx.Linear, 4, 3)),
    (
      dpgeo.prism,
      functools.partial(nnx.LoRA, 4, 2, 3, b_initializer=nnx.initializers.normal(1)),
    ),
  ],
)
def test_an_nnx_optimizer_equals_the_plain_loop(factory, layer):
  def loss(model, x):
    return jnp.sum(model(x) ** 2)

  tx, x = factory(0.1, PLAN, clip_norm=1.0, key=SECRET_KEY), normal(0, 5, 4)
  plain, model = (layer(rngs=nnx.Rngs(0)) for _ in range(2))
  state, optimizer = tx.init(plain), nnx.Optimizer(model, tx, wrt=nnx.Param)
  for _ in range(3):
    optimizer.update(model, dpgeo.clipped_sum(loss)(model, optimizer, x))
    updates, state = tx.update(dpgeo.clipped_sum(loss)(plain, state, x), state, plain)
    plain = optax.apply_updates(plain, updates)
  assert_close(model, plain)
  assert dpgeo.spent(optimizer).steps == 3


@pytest.mark.parametrize("beta", [0.0, 0.9])
def test_muon_s_rho_is_the_noise_in_its_buffer(beta):
  tau = dpgeo.noise_stddev(PLAN, CLIP_NORM)
  link = probes.with_probes(lambda *given: given[2], tau, beta, KEY, None)
  state, buffer = link.init(None), 0
  for row in releases():
    rho, state = link.update(None, state)
    assert rho == pytest.approx((buffer := beta * buffer + row).std(), rel=0.01)
  assert tau == pytest.approx(np.diag(COVARIANCE).mean() ** 0.5)


def test_adam_s_correction_is_the_noise_in_its_second_moment():
  tau, second = dpgeo.noise_stddev(PLAN, CLIP_NORM), 0
  link = dpgeo.scale_by_adam_bc(tau, b1=0.0, b2=0.8)
  state, g = link.init(jnp.zeros(())), 2 * tau
  for t, variance in enumerate(np.diag(COVARIANCE), 1):
    second = 0.8 * second + 0.2 * variance
    expected = second / (1 - 0.8**t)
    assert levels.in_second_moment(tau, 0.8, t) == pytest.approx(expected, rel=1e-4)
    direction, state = link.update(jnp.float32(g), state)
    assert direction == pytest.approx(g / np.sqrt(g**2 - expected), rel=1e-4)


def test_prism_s_floor_is_the_first_step_s_own_noise():
  params = {"adapter": mixed_params()["adapter"]}
  small = optax.tree.scale(1e-4, params)
  banded, plain = (
    (link := dpgeo.scale_by_rank_adam(tau)).update(small, link.init(params), params)[0]
    for tau in (dpgeo.noise_stddev(PLAN, CLIP_NORM), COVARIANCE[0, 0] ** 0.5)
  )
  # Under bands, the first moment is not divided by 1 − β₁.
  assert_close(optax.tree.scale(10, banded), plain, 1e-3)


@pytest.mark.parametrize("name", ["dp_sgd", "prism_muon"])
def test_the_best_attack_finds_the_claimed_separation(name):
  plan = dpgeo.PrivacyPlan.calibrate(
    num_examples=50, lot_size=25, steps=4, epsilon=2, delta=1e-5, bands=2
  )
  found = audit_gradients(
    shipped.optimizer(name, plan), shipped.parameters(), runs=6000
  )
  separation = (
    found.scores_in.mean() - found.scores_out.mean()
  ) / found.scores_out.std()
  assert not found.refutes
  assert 0.7 < separation * plan.noise_multiplier / 2**0.5 < 1.12
