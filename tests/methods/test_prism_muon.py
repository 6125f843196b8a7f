import functools

import jax
import numpy as np
import optax
import pytest

import dpgeo
from dpgeo.geometry import fixed_rank
from dpgeo.geometry.fixed_rank import Pair
from tests.helpers import KEY, assert_close, make_plan, normal
from tests.methods import dense_prism
from tests.methods.test_muon import dense_q
from tests.methods.test_prism import LOTS, STARTS, assert_follows, regauged, trajectory


def dense_trajectory(starts, lots, *, rms=False, decay=0.0, **settings):
  """prism_muon on whole float64 matrices, at a rate of 0.3 and a clip norm of 1."""
  rank = starts[0][0].shape[1]
  zs = [np.float64(a) @ np.float64(b).T for a, b in starts]
  buffers = [np.zeros_like(z) for z in zs]
  for lot in lots:
    tangents = [dense_prism.project(z, rank, g) for z, g in zip(zs, lot, strict=True)]
    norms = np.sqrt(sum(np.sum(g**2, axis=(1, 2)) for g in tangents))
    weights = np.minimum(1, 1 / norms) / len(norms)
    for i, z in enumerate(zs):
      project = functools.partial(dense_prism.project, z, rank)
      buffers[i] = 0.8 * project(buffers[i]) + np.tensordot(weights, tangents[i], 1)
      step = project(dense_q(buffers[i], **settings))
      step *= 0.2 * max(z.shape) ** 0.5 if rms else 1
      u, s, vt = np.linalg.svd(z - 0.3 * (step + 2 * decay * z))
      zs[i] = u[:, :rank] * s[:rank] @ vt[:rank]
    yield list(zs)


@functools.cache
def noiseless(**options):
  return dpgeo.prism_muon(
    0.3, make_plan(lot_size=6), clip_norm=1.0, momentum=0.8, **options
  )


@pytest.mark.parametrize("gauge", ["none", "scale", 1, 2])
def test_follows_the_dense_float64_version_in_any_gauge(gauge):
  found = trajectory(noiseless(), regauged(STARTS, gauge), LOTS)
  assert_follows(found, dense_trajectory(STARTS, LOTS), STARTS)


def test_so_do_its_options_and_without_noise_nothing_is_corrected():
  tx = noiseless(
    newton_schulz=dpgeo.NewtonSchulz(steps=3),
    match_adam_rms=True,
    weight_decay=0.05,
    bias_correction=True,
  )
  expected = dense_trajectory(STARTS, LOTS, rms=True, decay=0.05, steps=3)
  assert_follows(trajectory(tx, regauged(STARTS, 1), LOTS), expected, STARTS)


@pytest.mark.parametrize("shape", [(4, 9), (3, 5), (3, 3)])
def test_adapters_with_fewer_than_2r_rows_and_gradients_of_rank_one(shape):
  m, n = shape
  starts = [(normal(1, m, 3), normal(2, n, 3))]
  lots = [[np.stack([normal(t, m, 1) @ normal(9, 1, n)] * 6)] for t in range(3)]
  found = trajectory(noiseless(), starts, lots)
  assert_follows(found, dense_trajectory(starts, lots), starts)


def test_an_empty_lot_without_noise_leaves_z_alone():
  (found,) = trajectory(noiseless(), STARTS, [[0 * g for g in LOTS[0]]])
  assert_close(found, [a @ b.T for a, b in STARTS])


def product(at, step):
  a, b = at.factors()
  return step.a @ b.T + a @ step.b.T


def test_the_correction_removes_most_of_the_bias():
  (m, n, r), rho, draws = (7, 6, 2), 0.1, 4000
  factors = Pair(normal(0, m, r), normal(1, n, r))
  params, at = {"lora_a": factors.a, "lora_b": factors.b.T}, fixed_rank.locate(factors)
  signal = Pair(normal(2, m, r), normal(3, n, r))

  def direction(link, coordinates):
    tx = optax.chain(dpgeo.lift_to_factors(), link)
    state = optax.EmptyState(), link.init(params)
    step, _ = tx.update(
      {"lora_a": coordinates.a, "lora_b": coordinates.b.T}, state, params
    )
    return product(at, Pair(step["lora_a"], step["lora_b"].T))

  def noisy(make, key):
    u = rho * jax.random.normal(key, (m + n, r))
    pair = (optax.tree.add_scale(signal, sign, Pair(u[:m], u[m:])) for sign in (1, -1))
    return sum(direction(make(key), x) for x in pair) / 2

  def bias(make):
    mean = jax.jit(jax.vmap(functools.partial(noisy, make)))(
      jax.random.split(KEY, draws)
    )
    return np.linalg.norm(mean.mean(0) - direction(plain, signal))

  plain = dpgeo.scale_by_tangent_newton_schulz()
  corrected = bias(lambda key: dpgeo.scale_by_tangent_newton_schulz_bc(rho, key=key))
  assert corrected < 0.25 * bias(lambda _: plain)


def test_a_zero_start_is_refused():
  params = {"lora_a": normal(0, 5, 2), "lora_b": np.zeros((2, 4), "float32")}
  with pytest.raises(dpgeo.UsageError, match=r"lora_b = 0.*random_start"):
    noiseless().init(params)
