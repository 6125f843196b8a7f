"""Builds a run's plan, optimizer and model from its config."""

import inspect
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax
from flax import nnx
from ml_collections import ConfigDict

from dpgeo import checks, optimizers
from dpgeo.geometry.newton_schulz import NewtonSchulz
from dpgeo.models import pretrained
from dpgeo.models.decoder import Decoder
from dpgeo.models.lora import add_lora
from dpgeo.privacy.plan import PrivacyPlan
from dpgeo.privacy.rule import PerMatrix
from dpgeo.training.config import lora_rank
from dpgeo.transforms.muon import hidden_matrices

OPTIMIZERS: dict[str, Callable[..., optax.GradientTransformationExtraArgs]] = {
  "dp_sgd": optimizers.dp_sgd,
  "dp_adam": optimizers.dp_adam,
  "dp_muon": optimizers.dp_muon,
  "dp_muon_bc": optimizers.dp_muon_bc,
  "prism": optimizers.prism,
}


def plan(config: ConfigDict, num_examples: int) -> PrivacyPlan:
  """The plan that spends `privacy.epsilon`."""
  return PrivacyPlan.calibrate(
    num_examples=num_examples,
    lot_size=config.privacy.lot_size,
    steps=config.train.steps,
    epsilon=config.privacy.epsilon,
    delta=config.privacy.delta,
    accountant=config.privacy.accountant,
  )


def optimizer(
  config: ConfigDict, plan: PrivacyPlan
) -> optax.GradientTransformationExtraArgs:
  """The named optimizer, with those of the settings that it takes."""
  checks.choice("optimizer.name", config.optimizer.name, OPTIMIZERS)
  factory = OPTIMIZERS[config.optimizer.name]
  options = {
    name: value
    for name, value in config.optimizer.items()
    if value is not None and name in inspect.signature(factory).parameters
  }
  for name in {"learning_rate", "adam_learning_rate"} & options.keys():
    options[name] = _schedule(
      config, checks.number(f"optimizer.{name}", options[name], 0)
    )
  if "newton_schulz" in options:
    options["newton_schulz"] = NewtonSchulz(**options["newton_schulz"])
  clipping = config.privacy.clipping
  if clipping == "per_matrix":  # The same blocks under every optimizer.
    clipping = PerMatrix(hidden_matrices)
  return factory(
    plan=plan, clip_norm=config.privacy.clip_norm, clipping=clipping, **options
  )


def outline(config: ConfigDict) -> pretrained.Pretrained:
  """The pretrained model's architecture and tokenizer, without its weights."""
  return pretrained.outline(config.model.name, **_loading(config))


def model(config: ConfigDict) -> pretrained.Pretrained:
  """The pretrained model, with its adapters if it has any."""
  loaded = pretrained.load_pretrained(config.model.name, **_loading(config))
  adapt(config, loaded.model)
  return loaded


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
      rngs=nnx.Rngs(config.seed),
    )


def _loading(config: ConfigDict) -> dict[str, Any]:
  dtype = pretrained.named_dtype(config.model.dtype)
  return {
    "dtype": dtype,
    "weight_dtype": dtype if lora_rank(config) else jnp.float32,
    "ignore_options": config.model.ignore_options.replace(",", " ").split(),
  }


def _schedule(config: ConfigDict, peak: float) -> optax.Schedule:
  warmup, steps = config.optimizer.warmup_steps, config.train.steps
  if warmup >= steps:
    raise checks.UsageError(
      f"optimizer.warmup_steps={warmup} is the whole run. Use fewer than {steps}."
    )
  shapes = {
    "constant": optax.constant_schedule(peak),
    "linear": optax.linear_schedule(peak, 0, steps - warmup),
    "cosine": optax.cosine_decay_schedule(peak, steps - warmup),
  }
  checks.choice("optimizer.schedule", config.optimizer.schedule, shapes)
  rise = optax.linear_schedule(peak / (warmup + 1), peak, warmup)
  return optax.join_schedules([rise, shapes[config.optimizer.schedule]], [warmup])
