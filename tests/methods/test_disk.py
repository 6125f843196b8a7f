import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dpgeo
from tests.helpers import assert_close, make_plan, normal

X, W = normal(0, 5, 3, 6), 0.5 * normal(1, 6, 4)


def loss(w, x):
  return jnp.sum(jnp.tanh(x @ w) ** 2)


def gradient(w, x):
  y = np.tanh(x @ w)
  return x.T @ (2 * y * (1 - y**2))


def chain(clip_norm, *links, rate=0.2):
  mechanism = dpgeo.privatize(make_plan(lot_size=len(X)), clip_norm=clip_norm)
  return optax.chain(mechanism, *links, optax.scale(-rate))


def trained(tx, loss, route="dense"):
  @jax.jit
  def step(w, state):
    if route == "vmap":
      grads = jax.vmap(jax.grad(loss), (None, 0, None))(w, X, state)
    else:
      grads = dpgeo.clipped_sum(loss, strategy=route)(w, state, X, state)
    updates, state = tx.update(grads, state, w)
    return w + updates, state

  w, state = W, tx.init(W)
  for _ in range(5):
    w, state = step(w, state)
  return w - W


@pytest.mark.parametrize(
  ("route", "tolerance"), [("vmap", 1e-5), ("dense", 1e-5), ("one_pass", 1e-3)]
)
def test_each_example_s_two_gradients_are_clipped_as_one(route, tolerance):
  kappa, gamma, clip_norm = 0.4, 0.6, 3.0
  a, w, d, g, clipped = (1 - kappa) / (kappa * gamma), np.float64(W), 0, None, []
  for _ in range(5):
    mixed = [a * gradient(w + gamma * d, x) + (1 - a) * gradient(w, x) for x in X]
    scales = [min(1, clip_norm / np.linalg.norm(m)) for m in mixed]
    new = np.tensordot(scales, mixed, 1) / len(X)
    g = new if g is None else (1 - kappa) * g + kappa * new
    d, clipped = -0.2 * g, clipped + [scale < 1 for scale in scales]
    w = w + d
  assert 0 < sum(clipped) < len(clipped)
  tx = chain(clip_norm, dpgeo.disk_filter(kappa, gamma))
  assert_close(trained(tx, dpgeo.two_point(loss), route), w - W, tolerance)


def test_on_a_quadratic_the_filter_does_not_lag_unless_the_loss_is_plain():
  def quadratic(w, x, *_):
    return jnp.sum((x @ w) ** 2)

  exact = trained(chain(np.inf, rate=0.03), quadratic)
  tx = chain(np.inf, dpgeo.disk_filter(0.3), rate=0.03)
  assert_close(trained(tx, dpgeo.two_point(quadratic)), exact)
  assert not np.allclose(trained(tx, quadratic), exact, atol=0.02)


def test_outside_jit_the_loss_is_traced_once():
  traces, tx = [], chain(1.0, dpgeo.disk_filter())

  def counted(w, x):
    traces.append(1)
    return loss(w, x)

  state = tx.init(W)
  for _ in range(3):
    dpgeo.clipped_sum(dpgeo.two_point(counted), strategy="dense")(W, state, X, state)
  assert len(traces) == 2  # At each point.


def test_mistakes_are_named():
  with pytest.raises(dpgeo.UsageError, match=r"no disk_filter.*after dpgeo.privatize"):
    trained(chain(1.0), dpgeo.two_point(loss))
  for wrong in ({"kappa": 0}, {"kappa": 1.5}, {"gamma": 0}):
    with pytest.raises(dpgeo.UsageError, match=next(iter(wrong))):
      dpgeo.disk_filter(**wrong)
