"""A bfloat16 model on a CPU goes through JAX's transformations as any other does."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from dpgeo import models
from dpgeo.evaluation.nll import example_loss
from dpgeo.models.wide_product import wide_product
from tests.helpers import assert_close
from tests.models.test_kernels import CONFIG, lot

# Small whole numbers, whose products and sums here are exact in bfloat16.
X, Y, DX, DY, BACK = (
  np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float32)
  for seed, shape in enumerate([(4, 3), (3, 5), (4, 3), (3, 5), (4, 5)])
)


def product(x, y):
  return wide_product("ti,io->to", x, y)


def gradient_of_y(x, y, back):
  return jax.grad(lambda y: jnp.sum(product(x, y) * back))(y)


@pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_forward_mode(run):
  found = run(lambda *xy: jax.jvp(product, xy, (DX, DY)))(X, Y)
  np.testing.assert_array_equal(found, [X @ Y, DX @ Y + X @ DY])
  jacobian = run(jax.jacfwd(product))(X, Y)
  np.testing.assert_array_equal(jacobian, np.einsum("ts,io->tosi", np.eye(4), Y))


def test_the_gradient_of_a_mapped_product():
  xs = np.stack([X, DX], axis=1)
  mapped = jax.vmap(product, (1, None))
  dxs, dy = jax.grad(lambda *xy: jnp.sum(mapped(*xy) * BACK), (0, 1))(xs, Y)
  np.testing.assert_array_equal(dxs, np.stack(2 * [BACK @ Y.T], axis=1))
  np.testing.assert_array_equal(dy, (X + DX).T @ BACK)


def test_shard_map_sums_the_gradient_of_a_shared_weight():
  mesh = jax.make_mesh((2,), ("d",), (AxisType.Auto,))
  specs = {"in_specs": (P("d"), P(), P("d")), "out_specs": P()}
  found = jax.shard_map(gradient_of_y, mesh=mesh, **specs)(X, Y, BACK)
  np.testing.assert_array_equal(found, X.T @ BACK)


def test_the_gradient_over_an_explicit_axis():
  with jax.set_mesh(jax.make_mesh((2,), ("d",), (AxisType.Explicit,))):
    x, back = jax.device_put((X, BACK), P("d"))
    np.testing.assert_array_equal(jax.jit(gradient_of_y)(x, Y, back), X.T @ BACK)


def test_a_models_forward_mode_agrees_with_its_float32_gradient():
  config = dataclasses.replace(CONFIG, layers=1, windows=())
  exact, model = (
    models.Decoder(config, dtype=d, rngs=nnx.Rngs(0)) for d in ("float32", "bfloat16")
  )
  example = jax.tree.map(lambda x: x[0], lot(6))
  gradient = jax.tree.leaves(jax.jit(jax.grad(example_loss))(exact, example))
  along = jax.tree.unflatten(jax.tree.structure(model), gradient)
  slope = jax.jit(lambda m, d: jax.jvp(lambda m: example_loss(m, example), (m,), (d,)))
  assert_close(slope(model, along)[1], sum(np.sum(g**2) for g in gradient), 3e-2)
