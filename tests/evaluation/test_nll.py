"""Logits at the targets alone give the loss and the gradient of all logits."""

import functools

import jax
import numpy as np
import optax
import pytest
from flax import nnx

from dpgeo import models
from dpgeo.data.tokens import Tokens
from dpgeo.evaluation.nll import example_loss
from tests.helpers import assert_close, norm

# No target, scattered ones as in a chat, exactly one chunk, and all.
IS_TARGET = np.array(
  [np.zeros(41), np.arange(41) % 3 == 1, np.arange(41) > 24, np.arange(41) > 0], bool
)
BATCH = Tokens(np.random.default_rng(0).integers(0, 400, (4, 41)), IS_TARGET)


def plain(model, example):
  logits, weights = model(example.ids[:-1]), example.is_target[1:]
  nll = optax.softmax_cross_entropy_with_integer_labels(logits, example.ids[1:])
  return (nll * weights).sum() / jax.numpy.maximum(weights.sum(), 1)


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


def test_a_frozen_head(model):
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

  assert "f32[40,400]" in program()
  assert "f32[40,400]" not in program(frozen_head=True)
