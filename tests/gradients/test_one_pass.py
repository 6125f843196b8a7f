"""One-pass clipping equals a loop over single examples, and really is taken."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import dpgeo
from dpgeo.data.tokens import Tokens
from dpgeo.evaluation.nll import example_loss
from dpgeo.gradients import per_example
from dpgeo.gradients.outer_products import OuterProducts
from dpgeo.models import load_pretrained
from dpgeo.trees import path_name
from tests.helpers import (
  KEY,
  assert_close,
  first_update,
  looped_clipped_sum,
  make_plan,
  norm,
  normal,
)

IDS = np.random.default_rng(0).integers(0, 7, (5, 6))  # With repeated tokens.


def state_for(params, clip_norm, **options):
  return dpgeo.privatize(make_plan(), clip_norm=clip_norm, **options).init(params)


def factored(loss, params, batch, strategy="one_pass"):
  """The names of the leaves that are kept as outer products."""
  differentiate = per_example.value_and_gradient(
    params, state_for(params, 1)[0], strategy
  )
  example = jax.tree.map(lambda x: x[0], batch)
  _, leaves = jax.eval_shape(lambda e: differentiate(lambda p: loss(p, e)), example)
  names = [path_name(path) for path, _ in jax.tree.leaves_with_path(params)]
  return {n for n, g in zip(names, leaves, strict=True) if isinstance(g, OuterProducts)}


def assert_equals_loop(loss, params, batch, tolerance=2e-4):
  """With a bound that some examples exceed and others do not."""
  grads = jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(params, batch)
  rows = range(len(jax.tree.leaves(batch)[0]))
  clip_norm = np.median(
    [norm(jax.tree.map(lambda g, i=i: np.asarray(g)[i], grads)) for i in rows]
  )
  gradient = dpgeo.clipped_sum(loss, microbatch_size=2, strategy="one_pass")
  summed = gradient(params, state_for(params, clip_norm), batch)
  assert_close(
    summed.total, looped_clipped_sum(loss, params, batch, clip_norm), tolerance
  )


def tied(p, ids):
  return jax.nn.logsumexp(jnp.tanh(p["e"][ids] @ p["w"]) @ p["e"].T)


def shared_layer(p, ids):
  layer = jax.jit(lambda x, w: jnp.tanh(x @ w + np.arange(4.0)))
  return jnp.sum(layer(layer(jnp.take(p["e"], ids, axis=0), p["w"]), p["w"].T) ** 2)


def vector_input(p, ids):
  return jnp.sum(jnp.sin(p["w"] @ p["e"][ids[0]]))


def grid_of_ids(p, ids):
  x = p["e"][ids.reshape(2, 3)] + p["e"][ids[:3]]
  return jnp.sum(jnp.sin(jnp.einsum("abi,ihd->dbah", x, p["heads"])))


def interleaved_axes(p, ids):
  return jnp.sum(jnp.sin(jnp.einsum("th,ihd->tid", p["e"][ids][:, :2], p["heads"])))


def out_of_range(p, ids):
  ids = 3 * ids - 9
  rows = [
    p["e"].at[ids].get(mode="fill", fill_value=0),
    p["e"].at[ids].get(mode="clip"),
  ]
  return jnp.sum(jnp.sin((rows[0] + 2 * rows[1] + 3 * p["e"][ids]) @ p["e"].T))


def penalised(p, ids):
  return tied(p, ids) + jnp.sum(p["w"] ** 2)


def scanned(p, ids):
  return jnp.sum(
    jax.lax.scan(lambda h, x: (jnp.tanh(h @ p["w"] + x), h), jnp.ones(4), p["e"][ids])[
      0
    ]
  )


def rematerialised(p, ids):
  return jnp.sum(jax.checkpoint(lambda x, w: jnp.sin(x @ w))(p["e"][ids], p["w"]))


def reshaped_and_sliced(p, ids):
  return jnp.sum(jnp.sin(p["e"][ids, :2] @ p["w"][:2] @ p["heads"].reshape(4, 6)))


def column_lookup(p, ids):
  return jnp.sum(jnp.sin(p["w"].T[ids % 4] @ p["e"].T))


def two_splits(p, ids):
  x = p["e"][ids]
  first, second = jnp.einsum("ti,ihd->thd", x, p["heads"]), p["heads"] @ x[:, :3].T
  return jnp.sum(jnp.sin(first)) + jnp.sum(jnp.cos(second))


@pytest.mark.parametrize(
  ("loss", "expected"),
  [
    (tied, {"e", "w"}),
    (shared_layer, {"e", "w"}),
    (vector_input, {"w"}),
    (grid_of_ids, {"e", "heads"}),
    (interleaved_axes, {"e", "heads"}),
    (out_of_range, {"e"}),
    (penalised, {"e"}),
    (scanned, {"e"}),
    (rematerialised, {"e", "w"}),
    (reshaped_and_sliced, set()),
    (column_lookup, {"e"}),
    (two_splits, {"e"}),
  ],
)
def test_plain_functions(loss, expected):
  params = {"e": normal(0, 7, 4), "w": normal(1, 4, 4), "heads": normal(2, 4, 2, 3)}
  assert factored(loss, params, IDS) == expected
  assert_equals_loop(loss, params, IDS)


def test_a_linen_model():
  class Model(nn.Module):
    @nn.compact
    def __call__(self, ids):
      embed = nn.Embed(7, 8)
      x = embed(ids)
      x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x))
      return embed.attend(nn.Dense(8)(nn.gelu(nn.Conv(8, (2,))(x))))

  def loss(params, ids):
    return -jnp.mean(nn.log_softmax(Model().apply({"params": params}, ids))[:, 0])

  params = jax.jit(Model().init)(KEY, IDS[0])["params"]
  expected = {
    "Embed_0.embedding",
    "Dense_0.kernel",
    "MultiHeadDotProductAttention_0.out.kernel",
  }
  assert factored(loss, params, IDS) >= expected
  assert_equals_loop(loss, params, IDS)


def test_an_nnx_model():
  rngs = nnx.Rngs(0)
  layers = nnx.Embed(7, 8, rngs=rngs), nnx.Linear(8, 9, rngs=rngs), nnx.gelu
  graph, params = nnx.split(nnx.Sequential(*layers, nnx.Linear(9, 3, rngs=rngs)))

  def loss(params, ids):
    return jnp.sum(nnx.merge(graph, params)(ids) ** 2)

  assert len(factored(loss, params, IDS)) == 3
  assert_equals_loop(loss, params, IDS)


def gpt2_problem(name, dtype="float32"):
  graph, params = nnx.split(load_pretrained(name, dtype=dtype).model)
  batch = Tokens(IDS * 40, np.arange(6) >= np.array([[1], [2], [3], [4], [5]]))
  return lambda params, e: example_loss(nnx.merge(graph, params), e), params, batch


@pytest.mark.parametrize(
  ("dtype", "tolerance"), [("float32", 2e-4), ("bfloat16", 0.03)]
)
def test_gpt2_with_its_tied_head(tiny_gpt2, dtype, tolerance):
  loss, params, batch = gpt2_problem(tiny_gpt2, dtype)
  matrices = {path_name(p) for p, x in jax.tree.leaves_with_path(params) if x.ndim == 2}
  assert factored(loss, params, batch, "auto") == matrices
  assert_equals_loop(loss, params, batch, tolerance)


@pytest.mark.hub
def test_the_guard_shrinks_real_gradients_by_under_one_percent():
  loss, params, _ = gpt2_problem("distilbert/distilgpt2")
  text = (
    " The Mill is a coffee shop by the river, near The Sorrento. It serves cheap food."
  )
  ids = np.array(
    [load_pretrained("distilbert/distilgpt2").tokenizer().encode(text).ids]
  )
  batch = Tokens(ids, np.ones_like(ids, bool))
  summed = dpgeo.clipped_sum(loss)(params, state_for(params, 0.1), batch)
  assert 0.099 < norm(summed) <= 0.1
  assert_close(summed, looped_clipped_sum(loss, params, batch, 0.1), 0.01)


def test_per_matrix_blocks_match_the_written_out_gradients():
  params = {"e": normal(0, 7, 4), "w": normal(1, 4, 4), "heads": normal(2, 4, 2, 3)}

  def loss(p, ids):
    return tied(p, ids) + grid_of_ids(p, ids)

  state = state_for(params, 0.3, clipping="per_matrix")
  grads = jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(params, IDS)
  expected = first_update(dpgeo.clip_and_sum(0.3, clipping="per_matrix"), params, grads)
  assert_close(
    dpgeo.clipped_sum(loss, strategy="one_pass")(params, state, IDS), expected, 1e-4
  )


def test_auto_writes_out_the_gradients_that_are_smaller_than_their_operands():
  params = {"large": normal(0, 64, 64), "thin": normal(1, 64, 2)}

  def loss(p, x):
    return jnp.sum(jnp.sin(x @ p["large"] @ p["thin"]))

  assert factored(loss, params, normal(2, 1, 8, 64), "auto") == {"large"}
  assert factored(loss, params, normal(2, 1, 100, 64), "auto") == set()
