"""Whether an optimizer lets banded noise cancel, as the strategy was fitted to."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dpgeo
from dpgeo.transforms.adam import scale_by_adam_under
from tests.helpers import SECRET_KEY, assert_close, mixed_params, normal
from tests.privacy.test_strategies import lower

STEPS, BETA, SIZE = 40, 0.8, 20_000
SCHEDULE = optax.linear_schedule(1.0, 0, STEPS)
PLAN = dpgeo.PrivacyPlan.calibrate(
  num_examples=2000,
  batch_size=100,
  steps=STEPS,
  epsilon=8,
  delta=1e-5,
  bands=16,
  momentum=BETA,
  schedule=SCHEDULE,
  normalized=True,
)
COMMON = {"clip_norm": 1.0, "key": SECRET_KEY}


def kept_by_heavy_ball():
  """The noise in a last weight, over its change under a gradient of τ."""
  inverse = np.linalg.inv(lower(PLAN.strategy, STEPS))
  weights = (STEPS - np.arange(STEPS)) @ lower(BETA ** np.arange(STEPS), STEPS)
  tau = np.sqrt(np.sum(inverse**2) / STEPS)
  return np.linalg.norm(weights @ inverse) / (weights.sum() * tau)


def kept_by(tx):
  """The same, from a gradient of τ/10 on a leaf that is no matrix."""
  params = {"adapter": mixed_params()["adapter"], "bias": jnp.zeros(SIZE)}
  tau = dpgeo.noise_stddev(PLAN, 1.0)
  grads = jax.tree.map(lambda x: jnp.zeros((PLAN.lot_size, *x.shape)), params)
  grads["bias"] += tau / 10

  def step(state, _):
    updates, state = tx.update(grads, state, params)
    return state, updates["bias"]

  moved = jax.lax.scan(step, tx.init(params), length=STEPS)[1].sum(axis=0)
  return float(moved.std() / (-10 * moved.mean()))


@pytest.mark.parametrize(
  ("name", "option"),
  [
    ("dp_sgd", "momentum"),
    ("dp_adam", "b1"),
    ("dp_adamw", "b1"),
    ("dp_ffa", "b1"),
    ("dp_lora_plus", "b1"),
    ("dp_lora_rite", "b1"),
    ("dp_muon", "adam_b1"),
    ("dp_muon_bc", "adam_b1"),
    ("prism", "b1"),
    ("prism_muon", "adam_b1"),
  ],
)
def test_adam_keeps_as_little_noise_as_heavy_ball(name, option):
  tx = getattr(dpgeo, name)(SCHEDULE, PLAN, **COMMON, **{option: BETA})
  assert kept_by(tx) == pytest.approx(kept_by_heavy_ball(), rel=0.05)


def test_optax_s_adam_keeps_much_more_than_the_link_that_the_guide_advises():
  def kept(link):
    rate = optax.scale_by_learning_rate(SCHEDULE)
    return kept_by(optax.chain(dpgeo.privatize(PLAN, **COMMON), link, rate))

  tau, least = dpgeo.noise_stddev(PLAN, 1.0), kept_by_heavy_ball()
  assert kept(dpgeo.scale_by_adam_bc(tau, b1=BETA, floor=tau**2)) < 1.05 * least
  assert kept(optax.scale_by_adam(BETA)) > 1.3 * least


def test_adam_s_form_under_bands_follows_its_equation():
  tau = dpgeo.noise_stddev(PLAN, 1.0)
  link = scale_by_adam_under(tau, b1=0.7, b2=0.9, eps=tau / 8)
  state, m, v = link.init(jnp.zeros(50)), 0, 0
  for t in range(1, 6):
    g = tau * np.geomspace(0.01, 100, 50) * normal(t, 50)
    m, v = 0.7 * m + 0.3 * g, 0.9 * v + 0.1 * g**2
    direction, state = link.update(jnp.float32(g), state)
    divisor = np.sqrt(np.maximum(v / (1 - 0.9**t), tau**2)) + tau / 8
    assert_close(direction, m / divisor, 1e-4)
