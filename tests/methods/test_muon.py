import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dpgeo
from dpgeo.trees import path_name
from tests.helpers import (
  KEY,
  assert_close,
  first_update,
  gradients_like,
  make_plan,
  normal,
  run,
)


def dense_q(m, steps=5, degree=2, polynomial="taylor", normalization="frobenius"):
  """Newton–Schulz in float64, as the scalar map that it is on the singular values."""
  u, s, vt = np.linalg.svd(np.float64(m), full_matrices=False)
  size = np.linalg.norm(s, axis=-1, keepdims=True)
  s = s / (np.maximum(1, size) if normalization == "capped" else size)
  for _ in range(steps):
    if polynomial == "quintic":
      s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    else:
      s = s * sum(
        math.factorial(2 * k) / (4**k * math.factorial(k) ** 2) * (1 - s**2) ** k
        for k in range(degree + 1)
      )
  return u * s[..., None, :] @ vt


@pytest.mark.parametrize(
  "settings",
  [
    {},
    {"steps": 9, "degree": 1},
    {"steps": 2, "degree": 4},
    {"polynomial": "quintic"},
    {"normalization": "capped"},
  ],
)
def test_newton_schulz_matches_float64_on_tall_wide_and_stacked_matrices(settings):
  shapes = [(40, 8), (8, 40), (16, 16), (3, 8, 40), (2, 2, 40, 8)]
  matrices = [0.03 * (1 + i) * normal(i, *shape) for i, shape in enumerate(shapes)]
  tx = dpgeo.scale_by_newton_schulz(dpgeo.NewtonSchulz(**settings))
  found, _ = jax.jit(tx.update)(matrices, tx.init(matrices))
  for q, m in zip(found, matrices, strict=True):
    assert_close(q, dense_q(m, **settings), 2e-5)


def test_zero_momentum_stays_zero():
  zero = jnp.zeros((3, 4))
  assert not first_update(dpgeo.scale_by_newton_schulz(), zero, zero).any()


def test_the_paper_s_form_follows_its_algorithm_in_float64():
  params = {
    "embed": normal(0, 9, 4),
    "layers": normal(1, 2, 4, 6),
    "bias": normal(2, 4),
  }
  lots = [gradients_like(params, 5, seed) for seed in range(3)]
  tx = dpgeo.dp_muon(
    0.1,
    make_plan(lot_size=4),
    clip_norm=0.1 * math.sqrt(3),
    clipping="per_matrix",
    newton_schulz=dpgeo.NewtonSchulz(normalization="capped"),
    momentum=0.9,
    adam_learning_rate=0.01,
  )
  found, _ = run(tx, params, lots)

  layers, buffer, rest_lots = np.float64(params["layers"]), 0, []
  for g in lots:
    clipped = (
      0.1 * g["layers"] / np.linalg.norm(g["layers"], axis=(2, 3), keepdims=True)
    )
    buffer = 0.9 * buffer + clipped.sum(axis=0) / 4
    layers = layers - 0.1 * dense_q(buffer, normalization="capped")
    norms = np.sqrt(np.sum(g["embed"] ** 2, (1, 2)) + np.sum(g["bias"] ** 2, 1))
    rest_lots.append(
      {k: np.tensordot(0.1 / norms / 4, g[k], 1) for k in ("embed", "bias")}
    )
  rest, _ = run(optax.adam(0.01), {k: params[k] for k in ("embed", "bias")}, rest_lots)
  assert_close(found, rest | {"layers": layers}, 1e-6)


def test_the_default_step_does_not_depend_on_the_clip_norm_and_can_match_adam_s_size():
  w, grads = jnp.zeros((8, 50)), normal(0, 1, 8, 50)
  for clip_norm in (0.001, 1.0):
    tx = dpgeo.dp_muon(0.5, make_plan(), clip_norm=clip_norm)
    assert_close(first_update(tx, w, grads), -0.5 * dense_q(grads[0]))
  tx = dpgeo.dp_muon(1.0, make_plan(), clip_norm=1.0, match_adam_rms=True)
  assert np.sqrt(np.mean(first_update(tx, w, grads) ** 2)) == pytest.approx(
    0.2, rel=1e-3
  )


def test_hidden_matrices_leaves_out_embeddings_heads_norms_and_biases():
  class Model(nn.Module):
    @nn.compact
    def __call__(self, ids):
      x = nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(nn.Embed(9, 4)(ids)))
      return nn.Dense(9, name="lm_head")(nn.Dense(4)(x))

  params = jax.eval_shape(Model().init, KEY, jnp.arange(3))["params"]
  params |= {
    "wte": np.ones((9, 4)),
    "stack": {"w": np.ones((3, 4, 4)), "ln_1": np.ones((3, 4))},
  }
  marks = jax.tree.leaves_with_path(dpgeo.hidden_matrices(params))
  attention = [
    f"MultiHeadDotProductAttention_0.{n}.kernel"
    for n in ("key", "out", "query", "value")
  ]
  assert [path_name(p) for p, mark in marks if mark] == [
    "Dense_0.kernel",
    *attention,
    "stack.w",
  ]


def test_the_rule_can_be_replaced():
  params = {"embed": normal(0, 4, 6), "kernel": normal(1, 4, 6), "v": normal(2, 4)}
  grads = gradients_like(params, 1)

  def muon(*names):
    return dpgeo.dp_muon(
      1.0, make_plan(), clip_norm=1, hidden=lambda p: {k: k in names for k in p}
    )

  updates = first_update(muon("embed"), params, grads)
  assert_close(updates["embed"], -dense_q(grads["embed"][0]))
  assert_close(updates["kernel"], -np.sign(grads["kernel"][0]), 1e-4)
  with pytest.raises(dpgeo.UsageError, match="'v' has shape"):
    first_update(muon("v"), params, grads)


SIGNAL = np.eye(4, 8, dtype=np.float32) * np.float32([[0.12], [0.08], [0.05], [0.03]])


def bias(optimizer, rho, normalization="capped", steps=1, draws=20_000, **options):
  """‖E[Q] − Q(signal)‖ of a whole optimizer, when its buffer holds noise of size ρ.

  The draws are the layers of one stack. Two runs with one key and opposite gradients
  give antithetic noise, which cancels the first-order term. Q commutes with flips of a
  row's and a column's signs, so the bias is diagonal; the rest is sampling error.
  """
  beta = 0.9
  tau = rho / math.sqrt(sum(beta ** (2 * t) for t in range(steps)))
  gain = sum(beta**t for t in range(steps))
  options["newton_schulz"] = dpgeo.NewtonSchulz(normalization=normalization)
  tx = optimizer(
    1.0, make_plan(tau / 100), clip_norm=100.0, key=KEY, momentum=beta, **options
  )
  update, params, means = jax.jit(tx.update), jnp.zeros((draws, 4, 8)), []
  for sign in (1, -1):
    state = tx.init(params)
    for _ in range(steps):
      q, state = update(jnp.broadcast_to(sign * SIGNAL / gain, (1, draws, 4, 8)), state)
    means.append(-sign * np.float64(q).mean(axis=0))
  assert dpgeo.spent(state).plan == make_plan(tau / 100)
  return np.linalg.norm(
    np.diag(np.mean(means, axis=0) - dense_q(SIGNAL, normalization=normalization))
  )


@pytest.mark.parametrize("normalization", ["capped", "frobenius"])
def test_the_bias_falls_as_rho_squared_and_corrected_as_rho_to_the_fourth(
  normalization,
):
  plain = [bias(dpgeo.dp_muon, rho, normalization) for rho in (0.004, 0.008)]
  corrected = [bias(dpgeo.dp_muon_bc, rho, normalization) for rho in (0.004, 0.008)]
  if normalization == "capped":  # Known values for the paper's form.
    assert plain == pytest.approx([0.020, 0.077], rel=0.05)
    assert corrected == pytest.approx([0.0007, 0.01], rel=0.25)
  assert math.log2(plain[1] / plain[0]) == pytest.approx(2, abs=0.1)
  assert math.log2(corrected[1] / corrected[0]) == pytest.approx(4, abs=0.4)


def test_the_correction_follows_the_noise_that_momentum_accumulates():
  options = {"rho": 0.004, "steps": 4, "draws": 3000, "probes": 2}
  assert bias(dpgeo.dp_muon_bc, **options) < 0.002
  assert bias(dpgeo.dp_muon_bc, correct_for="fresh", **options) > 0.01


def test_the_correction_costs_no_privacy_and_vanishes_without_noise():
  params = {"w": normal(0, 4, 6)}
  lots = [gradients_like(params, 2)] * 2

  def both(sigma):
    return [
      run(make(0.1, make_plan(sigma), clip_norm=1, key=KEY), params, lots)
      for make in (dpgeo.dp_muon, dpgeo.dp_muon_bc)
    ]

  (plain, _), (corrected, _) = both(0.0)
  assert_close(corrected, plain, 1e-6)
  (_, plain), (_, corrected) = both(1.0)
  assert dpgeo.spent(corrected) == dpgeo.spent(plain)


@pytest.mark.parametrize(
  ("build", "message"),
  [
    (lambda: dpgeo.NewtonSchulz(degree=0), "degree=0"),
    (lambda: dpgeo.NewtonSchulz(polynomial="quintic", degree=3), "degree=3"),
    (lambda: dpgeo.NewtonSchulz(normalization="max"), "frobenius, capped"),
    (lambda: dpgeo.dp_muon_bc(0.1, make_plan(), clip_norm=1, probes=0), "probes=0"),
    (lambda: dpgeo.dp_muon(0.1, make_plan(), clip_norm=1, momentum=1), "momentum=1"),
    (lambda: dpgeo.dp_muon(-0.1, make_plan(), clip_norm=1), "learning_rate=-0.1"),
    (lambda: dpgeo.dp_muon(0.1, 1.1, clip_norm=1), "PrivacyPlan, not float"),
  ],
)
def test_wrong_arguments(build, message):
  with pytest.raises(dpgeo.UsageError, match=message):
    build()
