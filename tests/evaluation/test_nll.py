"""Logits at the targets alone give the loss and the gradient of all logits."""

import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest
import scipy.special
from flax import nnx

from dpgeo import models
from dpgeo.data.tokens import Tokens
from dpgeo.evaluation import frozen_head, nll
from dpgeo.evaluation.nll import example_loss
from tests.helpers import assert_close, norm

# No target, scattered ones as in a chat, exactly one chunk, and all.
IS_TARGET = np.array(
  [np.zeros(41), np.arange(41) % 3 == 1, np.arange(41) > 24, np.arange(41) > 0], bool
)
BATCH = Tokens(np.random.default_rng(0).integers(0, 400, (4, 41)), IS_TARGET)


def plain(model, example):
  logits, weights = model(example.ids[:-1]), example.is_target[1:]
  losses = optax.softmax_cross_entropy_with_integer_labels(logits, example.ids[1:])
  return (losses * weights).sum() / jax.numpy.maximum(weights.sum(), 1)


def each(loss, model, rows):
  batch = Tokens(*(x[:rows] for x in BATCH))
  return jax.jit(jax.vmap(jax.value_and_grad(loss), (None, 0)))(model, batch)


@pytest.fixture
def model(tiny_gpt2):
  return models.load_pretrained(tiny_gpt2).model


def test_a_bound_on_the_targets(model):
  found = each(functools.partial(example_loss, most_targets=16), model, 3)
  for part, expected in zip(found, each(plain, model, 3), strict=True):
    assert_close(part, expected)


@pytest.mark.parametrize("pooled", [True, False])
def test_a_frozen_head(model, pooled, request):
  if not pooled:
    request.getfixturevalue("as_on_an_accelerator")
  value, grads = each(functools.partial(example_loss, frozen_head=True), model, 4)
  expected_value, expected = each(plain, model, 4)
  assert_close(value, expected_value)
  assert_close(nnx.state(grads.blocks), nnx.state(expected.blocks))
  assert value[0] == 0 == norm(jax.tree.map(lambda g: g[0], grads))


def test_a_frozen_head_never_holds_all_logits(model):
  example = Tokens(BATCH.ids[3], IS_TARGET[3])

  def program(**options):
    loss = functools.partial(example_loss, **options)
    return str(jax.make_jaxpr(jax.grad(loss))(model, example))

  assert "f32[40,512]" in program()
  assert "f32[40,512]" not in program(frozen_head=True)


def test_a_large_trained_head_holds_no_float32_logits(tiny_gpt2, monkeypatch):
  model = models.load_pretrained(tiny_gpt2, dtype="bfloat16").model
  model.config = dataclasses.replace(model.config, logit_cap=3.0)
  example = Tokens(BATCH.ids[3], IS_TARGET[3])

  def program():
    traced = jax.jit(lambda m: example_loss(m, example))
    return jax.jit(jax.grad(traced)).lower(model).as_text()

  assert "40x512xf32" in program()
  monkeypatch.setattr(nll, "_LARGE_VOCABULARY", 300)
  assert "40x400xf32" not in program()
  (value, grads), (expected_value, expected) = (
    each(loss, model, 4) for loss in (lambda m, e: example_loss(m, e), plain)
  )
  assert_close(value, expected_value, 1e-4)
  assert_close(grads, expected, 1e-2)


def test_the_padding_of_the_vocabulary_is_never_read(model):
  spoilt = nnx.clone(model)
  spoilt.embedding.table.set_value(model.embedding.table[...].at[400:].set(50.0))
  assert model.embedding.table.shape == (512, 32)
  assert model(BATCH.ids[0]).shape == (41, 400)
  found, expected = (each(example_loss, m, 4) for m in (spoilt, model))
  assert_close(found, expected, 0)
  assert norm(found[1].embedding.table[:, 400:]) == 0


@pytest.mark.parametrize("cap", [None, 3.0])
@pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-5), ("bfloat16", 2e-2)])
def test_a_frozen_head_in_slices(tiny_gpt2, monkeypatch, cap, dtype, bound):
  """The last slice overlaps the one before, and ends in the vocabulary's padding."""
  monkeypatch.setattr(frozen_head, "_SLICE", 192)
  monkeypatch.setattr(frozen_head, "_POOLED_ROWS", 24)
  model = models.load_pretrained(tiny_gpt2, dtype=dtype, weight_dtype=dtype).model
  model.config = dataclasses.replace(model.config, logit_cap=cap)
  x = 3 * np.random.default_rng(1).normal(size=(4, 41, 32)).astype(np.float32)
  values, gradient = jax.jit(jax.vmap(frozen_head.nll_and_gradient, (None, 0, 0, 0)))(
    model, x, *BATCH
  )

  normed, pull = jax.vjp(model.final_norm, x)
  table = np.asarray(model.embedding.table[:400], np.float64)
  logits = np.asarray(normed, np.float64) @ table.T
  slope = 1 if cap is None else np.cosh(logits / cap) ** -2
  log_p = scipy.special.log_softmax(cap * np.tanh(logits / cap) if cap else logits, -1)
  hot = np.eye(400)[BATCH.ids]
  back = IS_TARGET[..., None] * ((np.exp(log_p) - hot) * slope) @ table
  assert_close(values, IS_TARGET * -(hot * log_p).sum(-1), bound)
  assert_close(gradient, pull(back.astype(np.float32))[0], bound)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_no_sequence_changes_a_bit_of_another_s_result(tiny_gpt2, dtype):
  model = models.load_pretrained(tiny_gpt2, dtype=dtype).model
  run = jax.jit(jax.vmap(frozen_head.nll_and_gradient, (None, 0, 0, 0)))
  x = np.random.default_rng(1).normal(size=(4, 41, 32)).astype(np.float32)
  alone = run(model, x, BATCH.ids, IS_TARGET & (np.arange(4) == 3)[:, None])
  x[:3, 30] = np.nan
  for others in (IS_TARGET, np.r_[np.ones((3, 41), bool), IS_TARGET[3:]]):
    for found, expected in zip(run(model, x, BATCH.ids, others), alone, strict=True):
      np.testing.assert_array_equal(found[3], expected[3])
