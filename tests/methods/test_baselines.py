"""Each baseline against the property that defines it."""

import jax
import numpy as np
import pytest
import scipy.linalg

import dpgeo
from tests.helpers import (
  KEY,
  assert_close,
  first_update,
  gradients_like,
  make_plan,
  mixed_params,
  norm,
  normal,
  run,
)

PARAMS, UNCLIPPED = mixed_params(), {"clip_norm": 1e6}
NOISY = {"plan": make_plan(1.0), "clip_norm": 1.0, "key": KEY}
LOTS = [gradients_like(PARAMS, 3, seed) for seed in range(3)]


def test_adamw_is_adam_with_decay_outside_the_moments():
  found, _ = run(dpgeo.dp_adamw(0.1, make_plan(lot_size=3), **UNCLIPPED), PARAMS, LOTS)
  w, m, v = np.float64(PARAMS["kernel"]), 0, 0
  for t, lot in enumerate(LOTS, 1):
    g = np.float64(lot["kernel"]).mean(axis=0)
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
    w -= 0.1 * (m / (1 - 0.9**t) / np.sqrt(v / (1 - 0.999**t)) + 0.01 * w)
  assert_close(found["kernel"], w)


def test_lamb_moves_each_layer_by_a_share_of_its_norm():
  params = {"stack": normal(0, 3, 4, 5) * np.float32([1, 100, 0])[:, None, None]}
  grads = gradients_like(params, 3)
  step = first_update(dpgeo.dp_lamb(0.1, **NOISY), params, grads)["stack"]
  adam = first_update(dpgeo.dp_adam(0.1, **NOISY), params, grads)["stack"]
  for layer in range(2):
    length = 0.1 * norm(params["stack"][layer])
    assert_close(step[layer], adam[layer] * length / norm(adam[layer]), 1e-3)
  assert_close(step[2], adam[2], 1e-3)  # As lora_b needs to leave zero.


def test_ffa_never_moves_lora_a():
  found, state = run(dpgeo.dp_ffa(0.1, **NOISY, weight_decay=0.5), PARAMS, LOTS)
  moved = jax.tree.map(lambda x, y: bool((x != y).any()), found, PARAMS)
  assert moved == {
    "adapter": {"lora_a": False, "lora_b": True},
    "kernel": True,
    "bias": True,
  }
  assert dpgeo.spent(state).steps == 3


@pytest.mark.parametrize("clipping", ["global", "per_matrix"])
def test_under_ffa_lora_a_takes_no_part_in_the_clip(clipping):
  def loss(params, x):
    return 1e3 * sum(x * leaf.sum() for leaf in jax.tree.leaves(params))

  state = dpgeo.dp_ffa(0.1, **NOISY, clipping=clipping).init(PARAMS)
  total = dpgeo.clipped_sum(loss)(PARAMS, state, np.ones(1, np.float32)).total
  assert norm(total["adapter"]["lora_a"]) == 0
  assert norm(total) == pytest.approx(1, rel=1e-5)


def test_lora_plus_gives_lora_b_alone_a_higher_rate():
  expected = first_update(dpgeo.dp_adam(0.1, **NOISY), PARAMS, LOTS[0])
  expected["adapter"]["lora_b"] *= 16
  assert_close(
    first_update(dpgeo.dp_lora_plus(0.1, **NOISY), PARAMS, LOTS[0]), expected
  )


TARGETS = normal(4, 5, 6, 5)  # Step t's gradient in Z is Z − TARGETS[t].


def product_after(tx, a, b):
  params = {"lora_a": np.float32(a), "lora_b": np.float32(b.T)}
  state, update = tx.init(params), jax.jit(tx.update)
  for target in TARGETS:
    a, bt = params["lora_a"], params["lora_b"]
    g = a @ bt - target
    grads = {"lora_a": (g @ bt.T)[None], "lora_b": (a.T @ g)[None]}
    updates, state = update(grads, state, params)
    params = jax.tree.map(np.add, params, updates)
  return params["lora_a"] @ params["lora_b"]


def dense_rite(a, b, rate, escaped_mass):
  """LoRA-RITE in float64, with the moments in Z's own basis, where none is carried."""
  factors = [np.float64(a), np.float64(b)]
  moments = [
    [np.zeros((len(x), len(y))), np.zeros((len(y),) * 2), 0]
    for x, y in (factors, factors[::-1])
  ]
  for t, target in enumerate(TARGETS, 1):
    b1, b2 = (beta * (1 - beta ** (t - 1)) / (1 - beta**t) for beta in (0.9, 0.999))
    g, steps = factors[0] @ factors[1].T - target, []
    for own, other, grad in zip(moments, factors[::-1], (g, g.T), strict=True):
      (m, w, rho), inverse = own, np.linalg.pinv(other)
      onto, u = other @ inverse, scipy.linalg.orth(other)
      falls = np.linalg.eigvalsh(w) - np.linalg.eigvalsh(onto @ w @ onto)
      rho = b2 * (rho + escaped_mass * max(0, min(falls.max(), falls.sum())))
      w = onto @ (b2 * w + (1 - b2) * grad.T @ grad / len(grad)) @ onto
      root = scipy.linalg.sqrtm(u.T @ w @ u + rho * np.eye(2)) + 1e-6 * np.eye(2)
      m = b1 * m @ onto + (1 - b1) * grad @ u @ np.linalg.inv(root) @ u.T
      own[:] = m, w, rho
      steps.append(m @ inverse.T)
    factors = [x - rate * step for x, step in zip(factors, steps, strict=True)]
  return factors[0] @ factors[1].T


@pytest.mark.parametrize("escaped_mass", [False, True])
def test_rite_follows_its_equations_in_every_gauge(escaped_mass):
  a, b, gauge = normal(0, 6, 2), normal(1, 5, 2), np.array([[10, 3], [-1, 0.2]])
  tx = dpgeo.dp_lora_rite(0.3, make_plan(), **UNCLIPPED, escaped_mass=escaped_mass)
  start, expected = a @ b.T, dense_rite(a, b, 0.3, escaped_mass)
  assert norm(expected - dense_rite(a, b, 0.3, not escaped_mass)) > 1e-2
  regauged = a @ gauge, b @ np.linalg.inv(gauge).T
  for factors in ((a, b), regauged):
    assert_close(product_after(tx, *factors) - start, expected - start, 1e-4)
  adam = dpgeo.dp_adamw(0.3, make_plan(), **UNCLIPPED)
  assert norm(product_after(adam, *regauged) - product_after(adam, a, b)) > 1


def test_rite_leaves_a_zero_start_and_treats_stacked_layers_apart():
  tx = dpgeo.dp_lora_rite(0.1, make_plan(), **UNCLIPPED)
  params = {"lora_a": normal(0, 2, 6, 2), "lora_b": np.zeros((2, 2, 5), np.float32)}
  lots = [gradients_like(params, 1, seed) for seed in range(3)]
  found, _ = run(tx, params, lots)
  second = jax.tree.map(lambda x: x[..., 1, :, :], (params, lots))
  assert_close(jax.tree.map(lambda x: x[1], found), run(tx, *second)[0], 1e-4)
  assert norm(found["lora_b"]) > 0


@pytest.mark.parametrize("name", ["dp_ffa", "dp_lora_plus", "dp_lora_rite"])
def test_a_method_for_adapters_refuses_parameters_without_any(name):
  with pytest.raises(dpgeo.UsageError, match="no LoRA factors"):
    getattr(dpgeo, name)(0.1, **NOISY).init({"kernel": PARAMS["kernel"]})
