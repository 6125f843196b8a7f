"""How each family's Hugging Face checkpoints map onto the decoder."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from dpgeo import checks
from dpgeo.models.config import DecoderConfig

_ACTIVATIONS: dict[str, Any] = {
  "gelu_new": "gelu_tanh",
  "gelu_pytorch_tanh": "gelu_tanh",
  "gelu": "gelu",
  "relu": "relu",
  "silu": "silu",
}


@dataclasses.dataclass(frozen=True)
class Family:
  """One architecture in transformers.

  Attributes:
    read_config: turns config.json into the decoder's configuration.
    prefix: starts the name of every tensor but the head's. Some checkpoints omit it.
    blocks: the name of the list of blocks.
    modules: the name of each of the decoder's modules, within its block if it has one.
    transposed: projections are stored as (out, in), as by `torch.nn.Linear`.
  """

  read_config: Callable[[Mapping[str, Any]], DecoderConfig]
  prefix: str
  blocks: str
  modules: Mapping[str, str]
  transposed: bool

  def module_name(self, path: tuple[Any, ...]) -> str:
    """The name in transformers of the decoder's module at `path`."""
    if path == ("head",):
      return "lm_head"
    if path[0] == "blocks":
      return f"{self.prefix}{self.blocks}.{path[1]}.{self.modules['.'.join(path[2:])]}"
    return self.prefix + self.modules[path[0]]

  def tensor_name(self, path: tuple[Any, ...]) -> str:
    """The name in transformers of the decoder's weight at `path`."""
    return self.module_name(path[:-1]) + (".bias" if path[-1] == "bias" else ".weight")

  def orient(self, path: tuple[Any, ...], tensor: Any) -> Any:
    """Converts between the checkpoint's layout and the decoder's, either way."""
    return tensor.T if self.transposed and path[-1] == "kernel" else tensor


def _gpt2_config(config: Mapping[str, Any]) -> DecoderConfig:
  for option in ("scale_attn_by_inverse_layer_idx", "add_cross_attention"):
    if config.get(option):
      raise checks.UsageError(
        f"The model's config.json sets {option}, which dpgeo does not implement. Use a "
        "model without it."
      )
  activation = config.get("activation_function", "gelu_new")
  checks.choice("activation_function", activation, _ACTIVATIONS)
  width, heads = config["n_embd"], config["n_head"]
  return DecoderConfig(
    vocab_size=config["vocab_size"],
    max_length=config["n_positions"],
    width=width,
    layers=config["n_layer"],
    heads=heads,
    kv_heads=heads,
    head_dim=width // heads,
    mlp_width=config.get("n_inner") or 4 * width,
    norm_eps=config.get("layer_norm_epsilon", 1e-5),
    activation=_ACTIVATIONS[activation],
    tied_head=config.get("tie_word_embeddings", True),
    attention_scale=None if config.get("scale_attn_weights", True) else 1.0,
  )


FAMILIES = {
  "gpt2": Family(
    read_config=_gpt2_config,
    prefix="transformer.",
    blocks="h",
    modules={
      "embedding": "wte",
      "position_embedding": "wpe",
      "final_norm": "ln_f",
      "attention_norm": "ln_1",
      "attention.qkv": "attn.c_attn",
      "attention.out": "attn.c_proj",
      "mlp_norm": "ln_2",
      "mlp.up": "mlp.c_fc",
      "mlp.down": "mlp.c_proj",
    },
    transposed=False,
  ),
}
