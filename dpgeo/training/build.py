"""Builds a run's plan and model from its config."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from ml_collections import ConfigDict

from dpgeo import processes
from dpgeo.models import pretrained
from dpgeo.models.decoder import Decoder
from dpgeo.models.lora import LoRAStart, add_lora
from dpgeo.privacy.plan import PrivacyPlan, scaled_down
from dpgeo.training.config import lora_rank, scale_down


def plan(config: ConfigDict, num_examples: int) -> PrivacyPlan:
  """The plan that spends `privacy.epsilon`, or its imitation."""
  whole = PrivacyPlan.calibrate(
    num_examples=num_examples,
    lot_size=config.privacy.lot_size,
    steps=config.train.steps,
    epsilon=config.privacy.epsilon,
    delta=config.privacy.delta,
    accountant=config.privacy.accountant,
  )
  factor = scale_down(config)
  return whole if factor == 1 else scaled_down(whole, factor)


def outline(config: ConfigDict) -> pretrained.Pretrained:
  """The pretrained model's architecture and tokenizer, without its weights."""
  return pretrained.outline(config.model.name, **_loading(config))


def model(config: ConfigDict, mesh: Mesh | None) -> pretrained.Pretrained:
  """The pretrained model, with its adapters if it has any."""
  loaded = pretrained.load_pretrained(config.model.name, mesh=mesh, **_loading(config))
  adapt(config, loaded.model)
  # On another kind of host, an SVD may come out with other signs.
  adapters = nnx.state(loaded.model, (nnx.LoRAParam, LoRAStart))
  nnx.update(loaded.model, processes.from_first(adapters))
  return loaded


def blank(config: ConfigDict, outlined: Decoder) -> Decoder:
  """`model` with zeros for its weights, to be traced."""
  zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), outlined)
  adapt(config, zeros)
  return zeros


def adapt(config: ConfigDict, model: Decoder) -> None:
  """Adds the adapters, if there are to be any."""
  if rank := lora_rank(config):
    add_lora(
      model,
      rank,
      targets=config.lora.targets or None,
      alpha=config.lora.alpha,
      dropout=config.lora.dropout,
      start=config.lora.start,
      start_scale=config.lora.start_scale,
      rngs=nnx.Rngs(config.seed),
    )


def _loading(config: ConfigDict) -> dict[str, Any]:
  dtype = pretrained.named_dtype(config.model.dtype)
  return {
    "dtype": dtype,
    "weight_dtype": dtype if lora_rank(config) else jnp.float32,
    "ignore_options": config.model.ignore_options.replace(",", " ").split(),
  }
