"""The methods that PRISM is compared with. They clip and noise the factors' gradients.

All take the common arguments of `dpgeo.optimizers`. Those made for LoRA find `lora_a`
and `lora_b` as `prism` does, and update any other leaves by Adam.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from dpgeo import checks
from dpgeo.optimizers.method import method
from dpgeo.privacy.devices import AxisName
from dpgeo.privacy.mechanism import privatize
from dpgeo.privacy.noise import noise_stddev
from dpgeo.privacy.plan import PrivacyPlan
from dpgeo.privacy.rule import PerMatrix
from dpgeo.transforms import chains
from dpgeo.transforms.adam import scale_by_adam_under
from dpgeo.transforms.adapters import lora_a, lora_b, lora_factors
from dpgeo.transforms.rite import scale_by_rite
from dpgeo.transforms.trust import scale_by_layer_trust_ratio
from dpgeo.trees import Tree


@method()
def dp_adamw(
  learning_rate: optax.ScalarOrSchedule,
  plan: PrivacyPlan,
  *,
  clip_norm: float,
  key: Array | None = None,
  axis_name: AxisName = None,
  clipping: str | PerMatrix = "global",
  b1: float = 0.9,
  b2: float = 0.999,
  weight_decay: float = 0.01,
) -> chains.Optimizer:
  """DP-AdamW: W ← W − η·(m̂/√v̂ + λW), with PyTorch's default λ."""
  chains.check_betas(b1, b2)
  tau = noise_stddev(plan, clip_norm)
  return chains.chain(
    privatize(
      plan, clip_norm=clip_norm, key=key, axis_name=axis_name, clipping=clipping
    ),
    chains.adam(tau, learning_rate, None, weight_decay, b1, b2),
  )


@method()
def dp_lamb(
  learning_rate: optax.ScalarOrSchedule,
  plan: PrivacyPlan,
  *,
  clip_norm: float,
  key: Array | None = None,
  axis_name: AxisName = None,
  clipping: str | PerMatrix = "global",
  b1: float = 0.9,
  b2: float = 0.999,
  weight_decay: float = 0.0,
) -> chains.Optimizer:
  """DP-LAMB: AdamW's direction, at the length η·‖W‖ in each layer where W ≠ 0."""
  chains.check_betas(b1, b2)
  tau = noise_stddev(plan, clip_norm)
  return chains.chain(
    privatize(
      plan, clip_norm=clip_norm, key=key, axis_name=axis_name, clipping=clipping
    ),
    scale_by_adam_under(tau, b1=b1, b2=b2, eps=1e-6),
    chains.decay(optax.add_decayed_weights, weight_decay),
    scale_by_layer_trust_ratio(),
    chains.descend(learning_rate),
  )


@method(adapters=True)
def dp_ffa(
  learning_rate: optax.ScalarOrSchedule,
  plan: PrivacyPlan,
  *,
  clip_norm: float,
  key: Array | None = None,
  axis_name: AxisName = None,
  clipping: str | PerMatrix = "global",
  b1: float = 0.9,
  b2: float = 0.999,
  weight_decay: float = 0.0,
) -> chains.Optimizer:
  """FFA-LoRA: Adam with `lora_a` frozen, so that noise enters Z linearly.

  `lora_a` takes no part in the clip, and neither noise nor decay reaches it.
  """
  chains.check_betas(b1, b2)
  tau = noise_stddev(plan, clip_norm)
  return chains.chain(
    privatize(
      plan,
      clip_norm=clip_norm,
      key=key,
      axis_name=axis_name,
      clipping=_no_share_for_a(clipping),
      coordinates=_without_a,
    ),
    chains.route(
      lora_a,
      optax.set_to_zero(),
      rest=chains.adam(tau, learning_rate, None, weight_decay, b1, b2),
    ),
  )


@method(adapters=True)
def dp_lora_plus(
  learning_rate: optax.ScalarOrSchedule,
  plan: PrivacyPlan,
  *,
  clip_norm: float,
  key: Array | None = None,
  axis_name: AxisName = None,
  clipping: str | PerMatrix = "global",
  b1: float = 0.9,
  b2: float = 0.999,
  rate_ratio: float = 16.0,
  weight_decay: float = 0.0,
) -> chains.Optimizer:
  """LoRA+: Adam, with `lora_b` at `rate_ratio` times the rate of the other leaves."""
  chains.check_betas(b1, b2)
  checks.hyperparameter("rate_ratio", rate_ratio)
  tau = noise_stddev(plan, clip_norm)
  return chains.chain(
    privatize(
      plan, clip_norm=clip_norm, key=key, axis_name=axis_name, clipping=clipping
    ),
    chains.adam(tau, learning_rate, None, weight_decay, b1, b2),
    optax.masked(optax.scale(rate_ratio), lora_b),
  )


@method(adapters=True)
def dp_lora_rite(
  learning_rate: optax.ScalarOrSchedule,
  plan: PrivacyPlan,
  *,
  clip_norm: float,
  key: Array | None = None,
  axis_name: AxisName = None,
  clipping: str | PerMatrix = "global",
  b1: float = 0.9,
  b2: float = 0.999,
  escaped_mass: bool = False,
  adam_learning_rate: optax.ScalarOrSchedule | None = None,
  weight_decay: float = 0.0,
) -> chains.Optimizer:
  """LoRA-RITE. Its step ignores the gauge, but the clip and the noise before it do not.

  `scale_by_rite` describes `escaped_mass`. Other leaves are updated by Adam at
  `adam_learning_rate`, by default `learning_rate`.
  """
  chains.check_betas(b1, b2)
  tau = noise_stddev(plan, clip_norm)
  return chains.chain(
    privatize(
      plan, clip_norm=clip_norm, key=key, axis_name=axis_name, clipping=clipping
    ),
    chains.route(
      lora_factors,
      scale_by_rite(b1=b1, b2=b2, escaped_mass=escaped_mass),
      chains.decay(optax.add_decayed_weights, weight_decay),
      chains.descend(learning_rate),
      rest=chains.adam(tau, learning_rate, adam_learning_rate, weight_decay, b1, b2),
    ),
  )


def _without_a(params: Tree) -> Callable[[Tree], Tree]:
  """Coordinates in which `lora_a` has no gradient."""
  frozen = lora_a(params)
  return lambda grads: jax.tree.map(
    lambda g, off: jnp.zeros_like(g) if off else g, grads, frozen
  )


def _no_share_for_a(clipping: str | PerMatrix) -> str | PerMatrix:
  """Unless blocks have weights of their own, those of `lora_a` get next to none."""
  clipping = PerMatrix() if clipping == "per_matrix" else clipping
  if not isinstance(clipping, PerMatrix) or clipping.weights is not None:
    return clipping
  return dataclasses.replace(
    clipping, weights=lambda p: jax.tree.map(lambda a: 1e-9 if a else 1.0, lora_a(p))
  )
