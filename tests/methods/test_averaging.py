import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import dpgeo
from tests.helpers import assert_close, mixed_params, normal


def average_of(iterates, decay):
  tx, params = dpgeo.average_weights(decay), optax.tree.zeros_like(iterates[0])
  state, update = tx.init(params), jax.jit(tx.update)
  for new in iterates:
    step = optax.tree.sub(new, params)
    updates, state = update(step, state, params)
    assert jax.tree.all(jax.tree.map(np.array_equal, updates, step))
    params = new
  return dpgeo.averaged((optax.EmptyState(), state), params)


def mean(values, decay):
  return np.average(np.float64(values), 0, decay ** np.arange(len(values))[::-1])


def product(adapter):
  return np.float64(adapter["lora_a"]) @ np.float64(adapter["lora_b"])


def best(z, rank):
  u, s, vt = np.linalg.svd(z, full_matrices=False)
  return u[..., :rank] * s[..., None, :rank] @ vt[..., :rank, :]


@pytest.mark.parametrize("decay", [0.0, 0.7, 1 - 1e-7, 1 - 1e-9, 1.0])
def test_whole_weights_get_their_weighted_mean(decay):
  iterates = [{"w": normal(t, 3, 4), "b": normal(t, 4)} for t in range(6)]
  expected = {name: mean([x[name] for x in iterates], decay) for name in "wb"}
  assert_close(average_of(iterates, decay), expected)


def test_adapters_get_the_mean_of_z_whatever_each_step_s_gauge():
  a, b, iterates = normal(0, 2, 20, 3), normal(1, 2, 3, 15), []
  for t in range(12):
    a, b = a + 0.05 * normal(2 + t, 2, 20, 3), b + 0.05 * normal(20 + t, 2, 3, 15)
    gauge = np.linalg.qr(normal(40 + t, 3, 3)).Q * np.float32([3, 1, 0.3])
    adapter = {"lora_a": a @ gauge, "lora_b": np.linalg.inv(gauge) @ b}
    iterates.append({"adapter": adapter, "head": normal(t, 4)})
  found, zs = average_of(iterates, 0.8), [product(x["adapter"]) for x in iterates]
  expected = best(mean(zs, 0.8), 3)
  error = np.linalg.norm(product(found["adapter"]) - expected)
  assert error < 1e-3 * np.linalg.norm(expected - zs[-1])
  assert_close(found["head"], mean([x["head"] for x in iterates], 0.8))


@pytest.mark.parametrize("shape", [(9, 2, 7), (3, 2, 7), (2, 3, 2)])
def test_a_zero_start_and_adapters_with_few_rows(shape):
  m, r, n = shape
  iterates = [
    {"lora_a": normal(t, m, r), "lora_b": t * normal(t, r, n)} for t in range(3)
  ]
  expected = best(mean([product(x) for x in iterates], 0.9), r)
  assert_close(product(average_of(iterates, 0.9)), expected)


def test_balanced_factors_that_stand_still_come_back_as_they_are():
  start = dpgeo.spectral_start(normal(0, 8, 6), 3)
  turn = np.linalg.qr(normal(1, 3, 3)).Q
  still = {"lora_a": start["lora_a"] @ turn, "lora_b": turn.T @ start["lora_b"]}
  assert_close(average_of([still] * 3, 0.5), still)


def test_before_any_step_it_is_the_parameters_in_their_own_type():
  params = jax.tree.map(lambda x: jnp.asarray(x, jnp.bfloat16), mixed_params())
  found = dpgeo.averaged(dpgeo.average_weights(0.9).init(params), params)
  assert {x.dtype for x in jax.tree.leaves(found)} == {jnp.dtype("bfloat16")}
  assert_close(found, params, 0)


def test_it_reads_the_state_of_an_nnx_optimizer():
  model = nnx.LoRALinear(4, 3, lora_rank=2, rngs=nnx.Rngs(0))
  optimizer = nnx.Optimizer(model, dpgeo.average_weights(1.0), wrt=nnx.Param)
  start = np.array(model.kernel[...])
  for _ in range(3):
    optimizer.update(model, optax.tree.ones_like(nnx.state(model, nnx.Param)))
  found = dpgeo.averaged(optimizer.opt_state, nnx.state(model, nnx.Param))
  assert_close(found["kernel"], start + 2)


def test_mistakes_are_named():
  params, tx = mixed_params(), dpgeo.average_weights(0.9)
  with pytest.raises(dpgeo.UsageError, match=r"no average.*average_weights"):
    dpgeo.averaged(optax.adam(1).init(params), params)
  with pytest.raises(dpgeo.UsageError, match="once"):
    dpgeo.averaged(optax.chain(tx, tx).init(params), params)
  with pytest.raises(dpgeo.UsageError, match="needs the parameters"):
    tx.update(params, tx.init(params))
  with pytest.raises(dpgeo.UsageError, match="decay=2 "):
    dpgeo.average_weights(2)
