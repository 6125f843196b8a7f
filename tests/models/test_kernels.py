"""What makes the decoder fast on an accelerator changes none of its results."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.extend import core

import dpgeo
from dpgeo import checks, models
from dpgeo.data.tokens import Tokens
from dpgeo.evaluation.nll import example_loss
from dpgeo.models import kernels
from tests.gradients.test_one_pass import factored
from tests.helpers import assert_close, looped_clipped_sum, make_plan, normal

CONFIG = models.DecoderConfig(
  vocab_size=300,
  max_length=1024,
  width=32,
  layers=2,
  heads=4,
  kv_heads=2,
  head_dim=8,
  mlp_width=64,
  windows=(5, None),
)


def lot(tokens):
  ids = np.random.default_rng(0).integers(0, 300, (3, tokens + 1))
  return Tokens(ids, np.ones_like(ids, bool))


def private_sum(model, loss=example_loss, clip_norm=0.1):
  state = dpgeo.privatize(make_plan(), clip_norm=clip_norm).init(model)
  summed = dpgeo.clipped_sum(loss, microbatch_size=2, strategy="one_pass")
  return jax.jit(lambda batch: summed(model, state, batch).total)


def equations(jaxpr):
  for eqn in jaxpr.eqns:
    yield eqn
    for inner in core.jaxprs_in_params(eqn.params):
      yield from equations(inner)


@pytest.mark.parametrize("window", [None, 1, 5, 12, 40])
def test_fused_attention_has_the_same_mask_groups_and_scale(window):
  q, k, v = normal(0, 12, 4, 8), normal(1, 2, 12, 8), normal(2, 2, 12, 8)
  scoring = kernels.Scoring(0.7, None, window)
  expected = kernels.written_out(q, k, v, np.arange(12), scoring)
  assert_close(kernels.fused(q, k, v, scoring), expected)


@pytest.mark.parametrize("remat", [False, True])
def test_a_clipped_sum_traces_through_cudnn_s_rules(
  remat, monkeypatch, as_on_an_accelerator
):
  cudnn = "jax._src.cudnn.fused_attention_stablehlo"
  monkeypatch.setattr(f"{cudnn}.check_cudnn_version", lambda: 91_000)
  monkeypatch.setattr(kernels, "_on_gpu", lambda: True)
  monkeypatch.setattr(kernels, "_fused_works", lambda *_: True)
  model = models.Decoder(CONFIG, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
  summed = private_sum(model, functools.partial(example_loss, remat=remat))
  assert "dot_product_attention_bwd" in str(jax.make_jaxpr(summed)(lot(520)))
  assert "dot_product_attention" not in str(jax.make_jaxpr(summed)(lot(100)))


def test_the_kernel_is_used_only_if_a_trial_agrees(monkeypatch, as_on_an_accelerator):
  def works(kernel):
    monkeypatch.setattr(kernels, "fused", kernel)
    trial = (12, 4, 8), (2, 12, 8), kernels.Scoring(0.3, None, None)
    return jax.jit(lambda: kernels._fused_works.__wrapped__(*trial))()

  def right(q, k, v, scoring):
    return kernels.written_out(q, k, v, np.arange(12), scoring)

  def refusing(*_, **__):
    raise NotImplementedError("Too old.")

  assert not works(right)
  monkeypatch.setattr(kernels, "_on_gpu", lambda: True)
  assert works(right)
  with pytest.warns(checks.Notice, match="Too old"):
    assert not works(refusing)
  with pytest.warns(checks.Notice, match="other values"):
    assert not works(lambda *a, **k: 1.1 * right(*a, **k))


def test_remat_keeps_one_pass_clipping_and_the_dropout():
  model = models.Decoder(CONFIG, rngs=nnx.Rngs(0))
  with_remat = functools.partial(example_loss, remat=True)
  found, expected = (factored(f, model, lot(10)) for f in (with_remat, example_loss))
  assert found == expected
  assert len(found) == 10

  models.add_lora(model, 2, dropout=0.5, start="random", rngs=nnx.Rngs(0))
  example = Tokens(*(x[0] for x in lot(10)))
  found, expected = (
    jax.jit(jax.grad(lambda m, f=f: f(m, example, nnx.Rngs(dropout=1))))(model)
    for f in (with_remat, example_loss)
  )
  assert_close(found, expected)


@pytest.fixture(params=["here", "as on an accelerator"])
def either_form(request):
  if request.param != "here":
    request.getfixturevalue("as_on_an_accelerator")


def test_in_bfloat16_no_product_with_the_vocabulary_is_float32(either_form):
  model = models.Decoder(CONFIG, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
  types = {
    operand.aval.dtype.name
    for eqn in equations(jax.make_jaxpr(private_sum(model))(lot(10)).jaxpr)
    if eqn.primitive.name == "dot_general"
    for operand in eqn.invars
    if 384 in operand.aval.shape
  }
  assert types == {"bfloat16"}


@pytest.mark.parametrize(
  ("dtype", "remat", "tolerance"), [("float32", True, 2e-3), ("bfloat16", False, 3e-2)]
)
def test_the_clipped_sum_equals_a_float32_loop(dtype, remat, tolerance, either_form):
  config = dataclasses.replace(CONFIG, layers=1, windows=())
  exact, model = (
    models.Decoder(config, dtype=d, rngs=nnx.Rngs(0)) for d in ("float32", dtype)
  )
  found = private_sum(model, functools.partial(example_loss, remat=remat))(lot(10))
  assert_close(found, looped_clipped_sum(example_loss, exact, lot(10), 0.1), tolerance)
