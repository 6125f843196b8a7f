"""The type in which a run's products are computed, when `model.dtype` is "auto"."""

import jax.numpy as jnp

from dpgeo import on_cpu
from dpgeo.models.config import DecoderConfig
from dpgeo.models.pretrained import default_dtype

# In a narrower model, products are too small a part of a step to repay the rounding.
_NARROWEST = 256


def fastest(model: DecoderConfig) -> str:
  """bfloat16 on an accelerator, and on a CPU that has instructions for it."""
  if on_cpu.is_backend() and on_cpu.has_bfloat16() and model.width >= _NARROWEST:
    return "bfloat16"
  return unrecorded()


def unrecorded() -> str:
  """What "auto" meant to a run whose checkpoints do not name their type."""
  return jnp.dtype(default_dtype()).name
