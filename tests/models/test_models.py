import json
import shutil

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import dpgeo
from dpgeo import models
from dpgeo.data.tokens import Corpus, Tokens
from dpgeo.evaluation.nll import example_loss, held_out_nll
from tests.helpers import assert_close, norm, normal

IDS = np.random.default_rng(0).integers(0, 400, (5, 12))
WEIGHT = normal(0, 40, 6)


@jax.jit
def logits(model, ids):
  return model(ids)


def test_lora_scales_by_alpha_over_rank_and_its_factors_are_leaves():
  layer = models.LoRA(WEIGHT, 2, alpha=6, start="zero", rngs=nnx.Rngs(0))
  layer.lora_b[...] = normal(1, 2, 6)
  x = normal(2, 3, 40)
  assert_close(layer(x), 3 * x @ np.float64(layer.lora_a[...]) @ normal(1, 2, 6))
  assert set(nnx.state(layer, nnx.LoRAParam)) == {"lora_a", "lora_b"}


def test_a_spectral_start_is_the_top_of_the_weight_and_changes_nothing():
  layer = models.LoRA(WEIGHT, 2, alpha=6, dropout=0.5, rngs=nnx.Rngs(0))
  u, s, vt = np.linalg.svd(np.float64(WEIGHT))
  assert_close(
    3 * layer.lora_a[...] @ layer.lora_b[...], u[:, :2] * s[:2] @ vt[:2], 1e-4
  )
  assert not layer(normal(2, 3, 40), nnx.Rngs(0)).any()


def test_dropout_acts_only_with_rngs_and_keeps_the_mean():
  layer = models.LoRA(np.eye(4), 4, dropout=0.25, start="zero", rngs=nnx.Rngs(0))
  layer.lora_a[...] = layer.lora_b[...] = jnp.eye(4)
  x = np.ones((5000, 4), np.float32)
  np.testing.assert_array_equal(layer(x), x)
  dropped = layer(x, nnx.Rngs(0))
  assert np.mean(dropped == 0) == pytest.approx(0.25, abs=0.01)
  assert dropped.mean() == pytest.approx(1, abs=0.02)


def test_bfloat16_compute_keeps_trained_weights_and_logits_in_float32(tiny_gpt2):
  exact = logits(models.load_pretrained(tiny_gpt2, dtype=jnp.float32).model, IDS[0])
  model = models.load_pretrained(
    tiny_gpt2, dtype=jnp.bfloat16, weight_dtype=jnp.bfloat16
  ).model
  models.add_lora(model, 2, targets=["up"], rngs=nnx.Rngs(0))
  found = logits(model, IDS[0])
  assert found.dtype == jnp.float32
  assert {x.dtype.name for x in jax.tree.leaves(nnx.state(model, nnx.LoRAParam))} == {
    "float32"
  }
  assert 1e-4 < norm(found - exact) / norm(exact) < 0.02


@pytest.mark.parametrize(
  ("backend", "dtype"), [("cpu", "float32"), ("gpu", "bfloat16")]
)
def test_accelerators_compute_in_bfloat16_by_default(
  tiny_gpt2, monkeypatch, backend, dtype
):
  monkeypatch.setattr(jax, "default_backend", lambda: backend)
  model = models.load_pretrained(tiny_gpt2).model
  assert jnp.dtype(model.dtype) == dtype
  assert {x.dtype.name for x in jax.tree.leaves(model)} == {"float32"}


def test_padding_leaves_a_gradient_unchanged_and_no_targets_give_zero(tiny_gpt2):
  model, gradient = (
    models.load_pretrained(tiny_gpt2).model,
    jax.jit(jax.grad(example_loss)),
  )
  is_target = (np.arange(12) >= 3) & (np.arange(12) < 7)
  padded = gradient(model, Tokens(IDS[0], is_target))
  assert_close(padded, gradient(model, Tokens(IDS[0, :7], is_target[:7])))
  assert norm(gradient(model, Tokens(IDS[0], np.zeros(12, bool)))) == 0


def test_held_out_nll_is_per_target_token(tiny_gpt2):
  model = models.load_pretrained(tiny_gpt2).model
  is_target = np.arange(12) >= np.array([[1], [4], [9], [12], [11]])
  terms = [
    -jax.nn.log_softmax(logits(model, ids))[t - 1, ids[t]]
    for ids, targets in zip(IDS, is_target, strict=True)
    for t in np.flatnonzero(targets)
  ]
  corpus = Corpus(Tokens(IDS.ravel(), is_target.ravel()), 12 * np.arange(6), 128, 0)
  assert held_out_nll(model, corpus, 2) == pytest.approx(np.mean(terms), rel=1e-5)


@pytest.mark.parametrize(
  ("change", "message"),
  [
    ({"model_type": "bert"}, "model_type='bert'.*gpt2"),
    ({"scale_attn_by_inverse_layer_idx": True}, "does not implement"),
    ({"activation_function": "mish"}, "'mish'"),
    ({"n_layer": 2}, r"h\.1\..* is missing"),
    ({"n_positions": 64}, r"wpe.weight .*\(128, 32\).*\(64, 32\)"),
  ],
)
def test_a_model_is_never_silently_different(tiny_gpt2, tmp_path, change, message):
  path = shutil.copytree(tiny_gpt2, tmp_path / "model") / "config.json"
  path.write_text(json.dumps(json.loads(path.read_text()) | change))
  with pytest.raises(dpgeo.UsageError, match=message):
    models.load_pretrained(path.parent)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_damaged_or_missing_file_is_named(tiny_gpt2, tmp_path, name):
  path = shutil.copytree(tiny_gpt2, tmp_path / "model") / name
  path.write_bytes(path.read_bytes()[:50])
  with pytest.raises(dpgeo.UsageError, match=f"{name} cannot be read"):
    models.load_pretrained(path.parent).tokenizer()
  path.unlink()
  with pytest.raises(dpgeo.UsageError, match=f"{name} is missing"):
    models.load_pretrained(path.parent).tokenizer()


def test_a_model_that_the_hub_refuses_gets_one_message(monkeypatch):
  def refuse(*_, **__):
    raise huggingface_hub.errors.LocalEntryNotFoundError("403")

  monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
  with pytest.raises(dpgeo.UsageError, match=r"'some/model'.*gated"):
    models.load_pretrained("some/model")
  with pytest.raises(dpgeo.UsageError, match=r"is not a folder. Give"):
    models.load_pretrained("./missing")


def test_wrong_use(tiny_gpt2):
  pretrained = models.load_pretrained(tiny_gpt2)
  with pytest.raises(dpgeo.UsageError, match=r"'q_proj'.*down, out, qkv, up"):
    models.add_lora(pretrained.model, 2, targets=["q_proj"], rngs=nnx.Rngs(0))
  with pytest.raises(dpgeo.UsageError, match="at most 128 tokens"):
    pretrained.model(np.zeros(129, int))
  with pytest.raises(dpgeo.UsageError, match="is not empty"):
    models.save_pretrained(pretrained, tiny_gpt2)
