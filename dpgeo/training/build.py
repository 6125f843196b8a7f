"""Builds a run's plan, optimizer, model and tokens from its config."""

import inspect
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from ml_collections import ConfigDict

from dpgeo import checks, optimizers
from dpgeo.data.pairs import TextPair, Tokens, encode
from dpgeo.geometry.newton_schulz import NewtonSchulz
from dpgeo.models.lora import add_lora
from dpgeo.models.pretrained import Pretrained, default_dtype, load_pretrained
from dpgeo.privacy.plan import PrivacyPlan
from dpgeo.privacy.rule import PerMatrix
from dpgeo.training.config import lora_rank
from dpgeo.training.progress import say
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


def model(config: ConfigDict) -> Pretrained:
  """The pretrained model, with its adapters if it has any."""
  dtype = (
    default_dtype() if config.model.dtype == "auto" else jnp.dtype(config.model.dtype)
  )
  rank = lora_rank(config)
  pretrained = load_pretrained(
    config.model.name, dtype=dtype, weight_dtype=dtype if rank else jnp.float32
  )
  if config.data.max_length > (limit := pretrained.model.config.max_length):
    raise checks.UsageError(
      f"data.max_length={config.data.max_length} is more than the model can read. Use "
      f"at most {limit}."
    )
  if rank:
    add_lora(
      pretrained.model,
      rank,
      targets=[name.strip() for name in config.lora.targets.split(",")],
      alpha=config.lora.alpha,
      dropout=config.lora.dropout,
      start=config.lora.start,
      rngs=nnx.Rngs(config.seed),
    )
  return pretrained


def tokens(
  config: ConfigDict, pretrained: Pretrained, pairs: list[TextPair], kind: str
) -> Tokens:
  """The records' tokens. Counts of cut records go to the terminal, and to no file."""
  length = config.data.max_length
  encoded = encode(pairs, pretrained.tokenizer(), pretrained.eos_token_id, length)
  if encoded.without_target == len(pairs):
    raise checks.UsageError(
      f"data.max_length={length} leaves no {kind} record a target token. Raise it."
    )
  if encoded.truncated:
    say(
      f"{encoded.truncated:,} {kind} records were cut to data.max_length={length} "
      f"tokens, and {encoded.without_target:,} of them lost their whole target. "
      "(ε does not cover these counts.)"
    )
  return encoded.tokens


def spread(pairs: list[TextPair], most: int | None) -> list[TextPair]:
  """At most `most` records, evenly spaced, since files are often sorted."""
  if most is None or most >= len(pairs):
    return pairs
  return [pairs[i] for i in np.linspace(0, len(pairs) - 1, most).round().astype(int)]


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
