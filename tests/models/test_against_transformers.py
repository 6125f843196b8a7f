"""transformers and PEFT as independent implementations."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from dpgeo import models
from dpgeo.models import families
from tests.helpers import KEY

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

IDS = np.random.default_rng(0).integers(0, 300, 24)


def ours(model, ids=IDS):
  return np.asarray(jax.jit(lambda model, ids: model(ids))(model, ids))


def theirs(model, ids=IDS):
  with torch.no_grad():
    return model.eval()(torch.tensor(ids)[None]).logits[0].numpy()


def load(name):
  return transformers.AutoModelForCausalLM.from_pretrained(
    name, dtype=torch.float32, attn_implementation="eager"
  )


def save_random(config, folder, **options):
  torch.manual_seed(0)
  model = transformers.AutoModelForCausalLM.from_config(config)
  for weight in model.parameters():
    weight.data += 0.2 * torch.randn_like(weight)
  model.save_pretrained(folder, **options)


def perturb(model, kind):
  params = nnx.state(model, kind)
  leaves, structure = jax.tree.flatten(params)
  rng = np.random.default_rng(1)
  moved = [x + np.float32(0.1 * rng.normal(size=x.shape)) for x in leaves]
  nnx.update(model, structure.unflatten(moved))


@pytest.mark.hub
def test_real_gpt2_has_transformers_logits():
  pretrained = models.load_pretrained("openai-community/gpt2", dtype=jnp.float32)
  text = (
    "The Vaults pub near Café Adriatic has a 5 star rating. Prices start at £30. " * 4
  )
  ids = np.array(pretrained.tokenizer().encode(text).ids)
  expected = theirs(load("openai-community/gpt2"), ids)
  assert np.abs(ours(pretrained.model, ids) - expected).max() < 1e-3


@pytest.mark.parametrize(
  "options",
  [
    {},
    {"tie_word_embeddings": False, "n_inner": 24, "activation_function": "relu"},
    {
      "scale_attn_weights": False,
      "layer_norm_epsilon": 0.1,
      "activation_function": "gelu",
    },
  ],
)
def test_gpt2_s_options_from_sharded_files(tmp_path, options):
  config = transformers.GPT2Config(
    vocab_size=300, n_embd=16, n_head=2, n_layer=2, **options
  )
  save_random(config, tmp_path, max_shard_size="20KB")
  assert len(list(tmp_path.glob("*.safetensors"))) > 1
  found = ours(models.load_pretrained(tmp_path, dtype=jnp.float32).model)
  assert np.abs(found - theirs(load(tmp_path))).max() < 1e-4


def test_a_whole_model_loads_in_transformers(tiny_gpt2, tmp_path):
  pretrained = models.load_pretrained(tiny_gpt2, dtype=jnp.float32)
  perturb(pretrained.model, nnx.Param)
  models.save_pretrained(pretrained, tmp_path)
  assert np.abs(ours(pretrained.model) - theirs(load(tmp_path))).max() < 1e-4
  assert np.abs(ours(pretrained.model) - theirs(load(tiny_gpt2))).max() > 0.1


@pytest.mark.parametrize("start", ["spectral", "random", "zero"])
def test_adapters_load_in_peft_onto_the_original_base(tiny_gpt2, tmp_path, start):
  pretrained = models.load_pretrained(tiny_gpt2, dtype=jnp.float32)
  models.add_lora(
    pretrained.model,
    4,
    targets=["qkv", "down"],
    alpha=6,
    start=start,
    rngs=nnx.Rngs(KEY),
  )
  base = theirs(load(tiny_gpt2))
  assert np.abs(ours(pretrained.model) - base).max() < 1e-4
  perturb(pretrained.model, nnx.LoRAParam)
  models.save_pretrained(pretrained, tmp_path)
  adapted = theirs(peft.PeftModel.from_pretrained(load(tiny_gpt2), tmp_path))
  assert np.abs(ours(pretrained.model) - adapted).max() < 1e-4
  assert np.abs(adapted - base).max() > 0.1


SIZES = {
  "vocab_size": 300,
  "hidden_size": 16,
  "intermediate_size": 24,
  "num_hidden_layers": 2,
  "num_attention_heads": 4,
  "num_key_value_heads": 2,
  "head_dim": 6,
}
LLAMA = models.DecoderConfig(
  vocab_size=300,
  max_length=64,
  width=16,
  mlp_width=24,
  layers=2,
  heads=4,
  kv_heads=2,
  head_dim=6,
  norm="rms",
  norm_eps=1e-6,
  activation="silu",
  gated_mlp=True,
  fused_qkv=False,
  bias=False,
  tied_head=False,
  rope_theta=1e4,
)
GEMMA2 = dataclasses.replace(
  LLAMA,
  norm="rms_offset",
  activation="gelu_tanh",
  tied_head=True,
  embedding_scale=4.0,
  post_norms=True,
  attention_scale=0.5,
  attention_cap=2.0,
  logit_cap=3.0,
  windows=(5, None),
)


@pytest.mark.parametrize(
  ("decoder", "config"),
  [
    (LLAMA, transformers.LlamaConfig(**SIZES)),
    (
      GEMMA2,
      transformers.Gemma2Config(
        query_pre_attn_scalar=4,
        attn_logit_softcapping=2.0,
        final_logit_softcapping=3.0,
        sliding_window=5,
        **SIZES,
      ),
    ),
  ],
  ids=["llama", "gemma2"],
)
def test_llama_and_gemma_are_configurations_of_the_decoder(
  decoder, config, tmp_path, monkeypatch
):
  before_mlp = "pre_feedforward" if decoder.post_norms else "post_attention"
  names = {
    "embedding": "embed_tokens",
    "final_norm": "norm",
    "attention_norm": "input_layernorm",
    "attention.out": "self_attn.o_proj",
    "attention_post_norm": "post_attention_layernorm",
    "mlp_norm": f"{before_mlp}_layernorm",
    "mlp_post_norm": "post_feedforward_layernorm",
    **{f"attention.{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"mlp.{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
  }
  family = families.Family(
    lambda _: decoder, "model.", "layers", names, transposed=True
  )
  monkeypatch.setitem(families.FAMILIES, config.model_type, family)
  save_random(config, tmp_path)
  found = ours(models.load_pretrained(tmp_path, dtype=jnp.float32).model)
  assert np.abs(found - theirs(load(tmp_path))).max() < 1e-4
