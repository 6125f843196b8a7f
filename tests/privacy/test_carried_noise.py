"""Banded noise in PRISM's coordinates, which move between steps."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import dpgeo
from dpgeo.geometry import fixed_rank
from dpgeo.geometry.fixed_rank import Pair
from dpgeo.privacy import bands
from tests.helpers import KEY, SECRET_KEY, make_plan, normal
from tests.privacy.test_strategies import lower

M, N, R, STEPS, BANDS, COPIES = 4, 3, 2, 6, 3, 60_000
SIZE = (M + N) * R
PLAN = make_plan(0.7, 1, steps=STEPS, bands=BANDS)
MOVING = [
  Pair(normal(0, M, R) + t * normal(1, M, R) / 3, normal(2, N, R) + normal(9 + t, N, R))
  for t in range(STEPS)
]


def as_params(pair):
  return {"lora_a": pair.a, "lora_b": pair.b.mT}


def basis(factor):
  """In float64, with the signs that dpgeo's has."""
  q, r = np.linalg.qr(np.float64(factor))
  return q * np.sign(np.diag(r))


def as_matrix(factors, x, y):
  q_a, q_b = map(basis, factors)
  return x @ q_b.T + q_a @ y.mT @ (np.eye(N) - q_b @ q_b.T)


def releases(path):
  """X and Y at each step, of many copies of one adapter whose factors take `path`."""
  tx = dpgeo.privatize(
    PLAN, clip_norm=1.0, key=SECRET_KEY, coordinates=dpgeo.tangent_coordinates
  )
  stacks = [
    jax.tree.map(lambda x: jnp.broadcast_to(x, (COPIES, *x.shape)), as_params(pair))
    for pair in path
  ]
  state, update, found = tx.init(stacks[0]), jax.jit(tx.update), []
  nothing = jax.tree.map(lambda x: jnp.zeros((0, *x.shape)), stacks[0])
  for params in stacks:
    row, state = update(nothing, state, params)
    found.append((np.float64(row["lora_a"]), np.float64(row["lora_b"]).mT))
  return found


def check_from_outside(found):
  """In units of the real noise, a record moves a run by 1/σ, and turns do not meet."""
  noise = np.hstack([x.reshape(COPIES, -1) for pair in found for x in pair])
  precision = np.linalg.inv(noise.T @ noise / COPIES) * PLAN.noise_multiplier**2
  blocks = precision.reshape(STEPS, SIZE, STEPS, SIZE).swapaxes(1, 2)
  norms = np.linalg.norm(blocks, 2, axis=(2, 3))
  assert np.diag(norms).max() == pytest.approx(1, abs=0.04), "another ε"
  assert np.triu(norms, BANDS).max() < 0.04, "turns overlap"


def test_the_real_noise_hides_any_record_while_the_frame_moves():
  check_from_outside(releases(MOVING))


def test_a_carrier_that_lengthens_the_noise_is_caught(monkeypatch):
  frame, carry = bands.CARRIERS[dpgeo.tangent_coordinates]
  faulty = bands.Carrier(frame, lambda *given: optax.tree.scale(1.2, carry(*given)))
  monkeypatch.setitem(bands.CARRIERS, dpgeo.tangent_coordinates, faulty)
  with pytest.raises(AssertionError, match="another ε"):
    check_from_outside(releases(MOVING))


def test_each_step_cancels_the_projection_of_the_old_noise():
  """What is left of it is uncorrelated with every earlier step's noise in Z."""
  c, seen = PLAN.strategy, []
  for factors, (x, y) in zip(MOVING, releases(MOVING), strict=True):
    left, right = (q @ q.T for q in map(basis, factors))
    seen = [left @ z + z @ right - left @ z @ right for z in seen]
    seen.insert(0, as_matrix(factors, x, y))
    fresh = sum(weight * z for weight, z in zip(c, seen, strict=False))
    energy = PLAN.noise_multiplier**2 * R * (M + N - R)
    assert np.sum(fresh**2) / COPIES == pytest.approx(energy, rel=0.01)
    for old in seen[1:]:
      assert abs(np.sum(fresh * old)) / COPIES < 0.01 * energy


def test_a_change_of_gauge_leaves_the_covariance_in_z_as_planned():
  a, b = MOVING[0]
  gauges = [normal(t, R, R) for t in range(STEPS)]
  path = [Pair(a @ gauge, b @ np.linalg.inv(gauge).T) for gauge in gauges]
  pairs = zip(path, releases(path), strict=True)
  noise = np.array([as_matrix(factors, *xy).ravel() for factors, xy in pairs])
  s = lower(PLAN.strategy, STEPS) / PLAN.noise_multiplier
  found = noise @ noise.T / (COPIES * R * (M + N - R))
  np.testing.assert_allclose(found, np.linalg.inv(s.T @ s), atol=0.02)


@pytest.mark.parametrize("error", [0, 0.01, 1, 1e6, 1e30, np.nan])
def test_no_error_in_the_frames_lengthens_the_noise(error, monkeypatch):
  def inexact(factor):
    return jnp.linalg.qr(factor)[0] + error * jnp.sin(99 * factor), None

  def model(first, *others):
    stacked = jax.tree.map(lambda *xs: np.stack(xs), *map(as_params, others))
    return {"one": as_params(first), "stacked": stacked, "bias": normal(0, 3)}

  monkeypatch.setattr(fixed_rank, "cholesky_qr", inexact)
  frame, carry = bands.CARRIERS[dpgeo.tangent_coordinates]
  old, new = model(*MOVING[:3]), model(*MOVING[3:])
  leaves, unravel = ravel_pytree(old)
  rows = carry(frame(old), frame(new), jax.vmap(unravel)(jnp.eye(len(leaves))))
  matrix = jax.vmap(lambda row: ravel_pytree(row)[0])(rows)
  assert np.linalg.norm(np.float64(matrix), 2) == pytest.approx(1, abs=1e-6)


def test_unhashable_coordinates_of_a_user_are_not_followed():
  @dataclasses.dataclass
  class Same:
    def __call__(self, params):
      return lambda grads: grads

  state = dpgeo.add_noise(PLAN, clip_norm=1.0, coordinates=Same()).init(jnp.ones(3))
  assert state.frame is None


def test_devices_whose_parameters_differ_still_release_the_same():
  tx = dpgeo.privatize(
    PLAN, clip_norm=1.0, key=KEY, axis_name="d", coordinates=dpgeo.tangent_coordinates
  )
  update = jax.pmap(tx.update, "d")

  def on_two(*trees):
    return jax.tree.map(lambda *xs: np.stack(xs), *trees)

  state = on_two(*[tx.init(as_params(MOVING[0]))] * 2)
  for t in range(3):
    params = on_two(*map(as_params, MOVING[t : t + 2]))
    row, state = update(jax.tree.map(lambda x: x[:, None], params), state, params)
  for first, second in map(np.asarray, row.values()):
    np.testing.assert_array_equal(first, second)
