import jax
import numpy as np
import optax
import pytest

import dpgeo
from tests.helpers import KEY, assert_close, first_update, make_plan, norm, normal, run

RHO = 0.01


def with_spectrum(m, n, in_edges):
  u, v = (np.linalg.qr(np.float64(normal(k, k, len(in_edges)))).Q for k in (m, n))
  return u * (RHO * (m**0.5 + n**0.5) * np.array(in_edges)) @ v.T


@pytest.mark.parametrize("strength", [1.0, 0.6])
@pytest.mark.parametrize("shape", [(12, 40), (40, 12)])
@pytest.mark.parametrize("largest", [1.3, 7, 100])
def test_singular_values_up_to_the_edge_shrink_and_the_others_stay(
  shape, strength, largest
):
  signal, noise = [largest, 1.2, 1.15], np.array([0.97, 0.9, 0.5, 0.01])
  m = np.float32(with_spectrum(*shape, [*signal, *noise]))
  found = first_update(dpgeo.shrink_noise(RHO, strength=strength), m, m)
  expected = with_spectrum(*shape, [*signal, *(1 - strength) * noise])
  assert norm(found - expected) < 0.02 * norm(with_spectrum(*shape, [1]))


@pytest.mark.parametrize("rho", [0.0, 1e-30, 1e-9])
def test_with_next_to_no_noise_nothing_is_removed(rho):
  m = {"full": normal(0, 6, 9), "thin": normal(1, 6, 1) @ normal(2, 1, 9)}
  assert_close(first_update(dpgeo.shrink_noise(rho), m, m), m, 1e-4)
  zero = np.zeros((3, 4), "float32")
  assert not first_update(dpgeo.shrink_noise(rho), zero, zero).any()


def test_the_edge_follows_the_mechanism_s_own_noise_through_the_momentum():
  plan, w = make_plan(2.0, lot_size=4), np.zeros((2, 60, 200), "float32")
  tau = dpgeo.noise_stddev(plan, 0.5)

  def share_left(assumed):
    front = [dpgeo.privatize(plan, clip_norm=0.5, key=KEY), optax.trace(0.9)]
    whole, left = (
      norm(run(optax.chain(*front, link), w, [0 * w[None]] * 12)[0])
      for link in (optax.identity(), dpgeo.shrink_noise(assumed, momentum=0.9))
    )
    return left / whole

  assert share_left(tau) < 0.01
  assert share_left(0.8 * tau) > 0.3


@pytest.mark.parametrize("name", ["dp_muon", "dp_muon_bc"])
def test_denoised_muon_steps_along_a_signal_that_plain_muon_buries(name):
  plan, w = make_plan(0.02), {"kernel": np.zeros((60, 80), "float32")}
  signal = normal(0, 60, 1) @ normal(1, 1, 80)
  signal /= np.linalg.norm(signal)

  def cosine(**options):
    tx = getattr(dpgeo, name)(1.0, plan, clip_norm=1.0, key=KEY, **options)
    step = first_update(tx, w, {"kernel": signal[None]})["kernel"]
    return -np.sum(step * signal) / np.linalg.norm(step)

  assert cosine() < 0.2 < 0.9 < cosine(denoise=1.0)


def test_it_uses_no_factorisation():
  m, tx = normal(0, 5, 7), dpgeo.shrink_noise(RHO)
  assert "custom_call" not in jax.jit(tx.update).lower(m, tx.init(m)).as_text()


def test_a_wrong_strength_is_refused():
  with pytest.raises(dpgeo.UsageError, match=r"denoise=2 .*\[0, 1\]"):
    dpgeo.dp_muon(0.1, make_plan(), clip_norm=1.0, denoise=2)
