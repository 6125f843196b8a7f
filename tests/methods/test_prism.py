import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.extend import core

import dpgeo
from dpgeo.geometry.linalg import cholesky_qr
from tests.helpers import (
  KEY,
  assert_close,
  first_update,
  flat,
  gradients_like,
  make_plan,
  mixed_params,
  normal,
)
from tests.methods import dense_prism

SHAPES = [(12, 9), (7, 16)]
STARTS = [(normal(m, m, 3), normal(n, n, 3)) for m, n in SHAPES]
LOTS = [[0.12 * normal(t + m, 6, m, n) for m, n in SHAPES] for t in range(8)]
SETTINGS = {"clip_norm": 1.0, "learning_rate": 0.05, "lot_size": 6}
NOISELESS = dpgeo.prism(0.05, make_plan(lot_size=6), clip_norm=1.0)


@functools.partial(jax.jit, static_argnums=0)
def step(tx, params, state, lot):
  grads = [
    {"lora_a": g @ p["lora_b"].mT, "lora_b": p["lora_a"].mT @ g}
    for p, g in zip(params, lot, strict=True)
  ]
  updates, state = tx.update(grads, state, params)
  return optax.apply_updates(params, updates), state


def trajectory(tx, starts, lots):
  params = [{"lora_a": np.float32(a), "lora_b": np.float32(b).mT} for a, b in starts]
  state = tx.init(params)
  for lot in lots:
    params, state = step(tx, params, state, lot)
    yield [np.float64(p["lora_a"]) @ np.float64(p["lora_b"]) for p in params]


def regauged(starts, gauge):
  if gauge == "none":
    return starts
  if gauge == "scale":
    change = np.diag([10.0, 0.1, 3.0])
  else:  # Condition number 30.
    left, right = (np.linalg.qr(np.float64(normal(gauge + i, 3, 3)))[0] for i in (0, 9))
    change = left @ np.diag([6.0, 1.0, 0.2]) @ right
  return [(a @ change, b @ np.linalg.inv(change).T) for a, b in starts]


def assert_follows(found, expected, starts):
  """Within 1e-4 of the distance moved, for each module at each step."""
  for zs, references in zip(found, expected, strict=True):
    for z, reference, (a, b) in zip(zs, references, starts, strict=True):
      assert np.linalg.norm(z - reference) < 1e-4 * np.linalg.norm(reference - a @ b.T)


@pytest.mark.parametrize("gauge", ["none", "scale", 1, 2])
def test_follows_the_dense_float64_version_in_any_gauge(gauge):
  found = trajectory(NOISELESS, regauged(STARTS, gauge), LOTS)
  assert_follows(found, dense_prism.trajectory(STARTS, LOTS, **SETTINGS), STARTS)


@pytest.mark.parametrize("gauge", ["none", "scale", 1, 2])
def test_follows_the_authors_trajectory_in_any_gauge(gauge, data_dir):
  path = data_dir.parent / "reference" / "prism_trajectory.npz"
  if not path.exists():
    pytest.skip("there is no reference/ beside DPGEO_DATA_DIR")
  stored = np.load(path)
  assert (stored["clip_norm"], stored["learning_rate"]) == (1.0, 0.05)
  starts = [(stored[f"A{i}"], stored[f"B{i}"]) for i in (0, 1)]
  lots = list(zip(stored["G0"], stored["G1"], strict=True))
  found = trajectory(NOISELESS, regauged(starts, gauge), lots)
  assert_follows(found, zip(stored["Z0"], stored["Z1"], strict=True), starts)


@pytest.mark.parametrize(
  ("floor", "dense_floor"),
  [
    ("constant", lambda other: 0.5 * 0.06**2),
    (
      "gram",
      lambda other: 0.5 * 0.06**2 * np.trace(np.linalg.inv(other.T @ other)) / 3,
    ),
  ],
)
def test_both_floors_and_weight_decay_follow_the_dense_version(floor, dense_floor):
  tx = optax.chain(
    dpgeo.privatize(
      make_plan(lot_size=6), clip_norm=1, coordinates=dpgeo.tangent_coordinates
    ),
    dpgeo.lift_to_factors(),
    dpgeo.scale_by_rank_adam(0.06, floor=floor),
    dpgeo.add_decayed_factors(0.1),
    optax.scale(-0.05),
    dpgeo.retract(),
  )
  dense = functools.partial(dense_prism.trajectory, STARTS, LOTS, decay=0.1, **SETTINGS)
  assert_follows(
    trajectory(tx, regauged(STARTS, 1), LOTS), dense(floor=dense_floor), STARTS
  )
  assert not np.allclose(
    list(dense())[-1][0], list(dense(floor=dense_floor))[-1][0], atol=0.01
  )


def test_stacked_layers_are_modules_of_their_own():
  starts = [(normal(i, 7, 3), normal(i + 5, 9, 3)) for i in range(3)]
  lots = [[0.2 * normal(3 * t + i, 6, 7, 9) for i in range(3)] for t in range(3)]
  stacked = [tuple(map(np.stack, zip(*starts[:2], strict=True))), starts[2]]
  found = trajectory(NOISELESS, stacked, [[np.stack(g[:2], 1), g[2]] for g in lots])
  expected = dense_prism.trajectory(starts, lots, **SETTINGS)
  assert_follows(([*both, third] for both, third in found), expected, starts)


@pytest.mark.parametrize("gauge", ["none", 1])
def test_noise_in_z_is_isotropic_on_the_tangent_space(gauge):
  (m, n, r), tau, draws = (6, 5, 3), 2.0 * 0.5 / 4, 20_000
  a, b = normal(0, m, r), normal(1, n, r)
  ((changed_a, changed_b),) = regauged([(a, b)], gauge)
  params = {"lora_a": np.float32(changed_a), "lora_b": np.float32(changed_b.T)}

  def noise(key):
    tx = optax.chain(
      dpgeo.privatize(
        make_plan(2.0, lot_size=4),
        clip_norm=0.5,
        key=key,
        coordinates=dpgeo.tangent_coordinates,
      ),
      dpgeo.lift_to_factors(),
      optax.scale(1e-3),  # A short step, on which the retraction is linear.
      dpgeo.retract(),
    )
    new = optax.apply_updates(
      params, first_update(tx, params, gradients_like(params, 0))
    )
    return (new["lora_a"] @ new["lora_b"] - a @ b.T).ravel() / 1e-3

  samples = np.float64(jax.jit(jax.vmap(noise))(jax.random.split(KEY, draws)))
  assert np.mean(np.sum(samples**2, 1)) == pytest.approx(
    tau**2 * r * (m + n - r), rel=0.01
  )
  basis = np.eye(m * n).reshape(-1, m, n)
  projector = dense_prism.project(np.float64(a) @ b.T, r, basis).reshape(m * n, -1)
  np.testing.assert_allclose(samples.T @ samples / draws / tau**2, projector, atol=0.04)


def test_the_state_sees_the_data_only_through_noise_on_every_coordinate():
  """A shift of the data is, to the whole state, the same as a shift of the noise."""
  params, plan = mixed_params(), make_plan(1.0)
  grads = gradients_like(params, 3)
  options = {"clip_norm": 1.0, "key": KEY}
  mechanism = dpgeo.privatize(plan, coordinates=dpgeo.tangent_coordinates, **options)
  noise = first_update(mechanism, params, gradients_like(params, 0))
  assert np.all(flat(noise) != 0)

  tx = dpgeo.prism(0.1, plan, **options)
  summed = first_update(
    dpgeo.clip_and_sum(1.0, coordinates=dpgeo.tangent_coordinates), params, grads
  )
  _, state = jax.jit(tx.update)(grads, tx.init(params), params)
  quiet = dpgeo.prism(0.1, make_plan(), **options)
  noised = dpgeo.ClippedSum(optax.tree.add(summed.total, noise), summed.rule)
  _, expected = jax.jit(quiet.update)(noised, quiet.init(params), params)
  assert_close(state[1:], expected[1:])


def test_other_leaves_join_the_clip_and_go_to_adam():
  params = mixed_params()
  grads = gradients_like(params, 1)
  grads["kernel"] *= 0
  a, b = (np.float64(params["adapter"][name]) for name in ("lora_a", "lora_b"))
  g = normal(7, 6, 5)
  grads["adapter"] = {
    "lora_a": np.float32(g @ b.T)[None],
    "lora_b": np.float32(a.T @ g)[None],
  }
  whole = np.hypot(
    np.linalg.norm(dense_prism.project(a @ b, 2, g)), np.linalg.norm(grads["bias"])
  )

  tx = dpgeo.prism(0.1, make_plan(), clip_norm=1.0, adam_learning_rate=0.3)
  updates, state = jax.jit(tx.update)(grads, tx.init(params), params)
  moment = state[1].inner_states["rest"].inner_state[0].mu["bias"]
  assert_close(moment, 0.1 * grads["bias"][0] / whole)
  assert_close(updates["bias"], -0.3 * np.sign(grads["bias"][0]), 1e-4)


def equations(jaxpr):
  for eqn in jaxpr.eqns:
    yield eqn
    for inner in core.jaxprs_in_params(eqn.params):
      yield from equations(inner)


def traced_step(modules):
  params = [{"lora_a": normal(0, 101, 4), "lora_b": normal(1, 4, 103)}] * modules
  tx = dpgeo.prism(0.1, make_plan(1.0), clip_norm=1.0, weight_decay=0.1, floor="gram")
  traced = jax.make_jaxpr(tx.update)(gradients_like(params, 2), tx.init(params), params)
  return list(equations(traced.jaxpr))


def test_a_cpu_factorises_one_matrix_at_a_time_and_a_tpu_all_at_once():
  """Batched LAPACK calls can deadlock on a CPU."""
  params = {"lora_a": normal(0, 7, 9, 3), "lora_b": normal(1, 7, 3, 8)}
  tx = dpgeo.prism(0.1, make_plan(1.0), clip_norm=1.0)
  traced = jax.jit(tx.update).trace(gradients_like(params, 2), tx.init(params), params)
  cpu, tpu = (
    traced.lower(lowering_platforms=(name,)).as_text().splitlines()
    for name in ("cpu", "tpu")
  )
  assert {"tensor<7x" in line for line in cpu if "@lapack" in line} == {False}
  assert any("tensor<7x3x3" in line for line in tpu if "stablehlo.cholesky" in line)


def test_a_step_is_batched_by_shape_at_full_precision_and_forms_no_large_matrix():
  one, many = traced_step(1), traced_step(5)
  names = [[eqn.primitive.name for eqn in eqns] for eqns in (one, many)]
  for costly in ("svd", "eigh", "cholesky"):
    assert names[0].count(costly) == names[1].count(costly) > 0
  assert max(np.prod(v.aval.shape) for eqn in many for v in eqn.outvars) < 101 * 103
  precisions = {
    e.params["precision"] for e in many if e.primitive.name == "dot_general"
  }
  assert precisions == {(jax.lax.Precision.HIGHEST,) * 2}


@pytest.mark.parametrize("condition", [1, 1e3, 1e6])
def test_the_frame_is_orthonormal_for_ill_conditioned_factors(condition):
  left, right = np.linalg.qr(normal(0, 200, 8))[0], np.linalg.qr(normal(1, 8, 8))[0]
  a = np.float32(left * np.geomspace(1, 1 / condition, 8) @ right)
  q, r = jax.jit(cholesky_qr)(a)
  np.testing.assert_allclose(q.T @ q, np.eye(8), atol=1e-5)
  assert_close(q @ r, a)


def test_a_spectral_start_is_the_truncated_svd_and_balanced():
  weights = normal(0, 2, 20, 12)
  start = dpgeo.spectral_start(weights, 3)
  u, s, vt = np.linalg.svd(np.float64(weights))
  assert_close(
    start["lora_a"] @ start["lora_b"], u[..., :3] * s[:, None, :3] @ vt[:, :3], 1e-4
  )
  assert_close(
    start["lora_a"].mT @ start["lora_a"], start["lora_b"] @ start["lora_b"].mT
  )


def test_a_spectral_start_has_full_rank_even_for_a_zero_weight():
  start = dpgeo.spectral_start(np.zeros((5, 7)), 2)
  assert np.linalg.matrix_rank(start["lora_a"] @ start["lora_b"]) == 2


def test_flax_s_lora_is_refused_at_zero_and_learns_after_a_random_start():
  graph, params = nnx.split(nnx.LoRA(6, 2, 5, rngs=nnx.Rngs(0)))
  x, target = normal(0, 200, 6), normal(1, 6, 2) @ normal(2, 2, 5)
  plan = make_plan(0.5, lot_size=100, steps=60, num_examples=200)
  tx = dpgeo.prism(0.1, plan, clip_norm=1.0, key=KEY)
  with pytest.raises(dpgeo.UsageError, match=r"lora_b = 0.*dpgeo.random_start"):
    tx.init(params)

  def loss(params, x):
    return jnp.sum((nnx.merge(graph, params)(x) - x @ target) ** 2)

  @jax.jit
  def train(params, state, batch, mask):
    updates, state = tx.update(
      dpgeo.clipped_sum(loss)(params, state, batch, mask=mask), state, params
    )
    return optax.apply_updates(params, updates), state

  params = dpgeo.random_start(params, KEY)
  state, before = tx.init(params), loss(params, x)
  for batch, mask in dpgeo.poisson_lots(plan, x, key=KEY):
    params, state = train(params, state, batch, mask)
  assert loss(params, x) < 0.05 * before


def test_a_random_start_fills_each_stacked_layer_and_leaves_the_rest():
  params = {"lora_a": np.zeros((2, 6, 3)), "lora_b": np.zeros((2, 3, 5)), "head": 7.0}
  start = dpgeo.random_start(params, KEY, singular_value=0.5)
  z = start["lora_a"] @ start["lora_b"]
  np.testing.assert_allclose(np.linalg.svd(z, compute_uv=False)[:, :3], 0.5, rtol=1e-5)
  assert not np.allclose(*z)
  assert start["head"] == 7


def test_a_jitted_init_refuses_a_zero_start_too():
  params = {"lora_a": normal(0, 4, 2), "lora_b": np.zeros((2, 4), np.float32)}
  with pytest.raises(Exception, match="lora_b = 0"):
    jax.block_until_ready(jax.jit(NOISELESS.init)(params))


@pytest.mark.parametrize(
  ("params", "message"),
  [
    ({"w": np.ones((3, 3))}, "no LoRA factors"),
    ({"q": {"lora_a": np.ones((3, 2))}}, "'q' .* lora_b: missing"),
    ({"lora_a": np.ones((2, 4)), "lora_b": np.ones((4, 2))}, "rank=4 .* at most 2"),
    ({"lora_a": np.ones((4, 2)), "lora_b": np.ones((4, 2))}, r"\(…, r, out\)"),
    ({"lora_a": np.ones((4, 2)), "lora_b": np.ones((2, 4))}, "singular value of"),
  ],
)
def test_wrong_adapters(params, message):
  with pytest.raises(dpgeo.UsageError, match=message):
    NOISELESS.init(params)
