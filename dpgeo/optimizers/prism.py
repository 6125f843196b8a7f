"""PRISM (Wang and Zhang, arXiv 2606.00944), and DP-Muon on its manifold."""

import math

import optax
from jaxtyping import Array

from dpgeo import checks
from dpgeo.geometry.newton_schulz import NewtonSchulz
from dpgeo.optimizers.method import method
from dpgeo.privacy.devices import AxisName
from dpgeo.privacy.mechanism import privatize
from dpgeo.privacy.noise import noise_stddev
from dpgeo.privacy.plan import PrivacyPlan, signal
from dpgeo.privacy.rule import PerMatrix
from dpgeo.transforms import chains
from dpgeo.transforms.adapters import lora_factors
from dpgeo.transforms.prism import (
  add_decayed_factors,
  lift_to_factors,
  retract,
  scale_by_rank_adam,
  tangent_coordinates,
)
from dpgeo.transforms.tangent_muon import (
  scale_by_tangent_newton_schulz,
  scale_by_tangent_newton_schulz_bc,
  scale_tangent_to_adam_rms,
  tangent_momentum,
)

_FEWEST_STEPS = 10
_STRONGEST_SIGNAL = 1e4  # About the most at which rates were measured.


@method(adapters=True, full_rank=True)
def prism(
  learning_rate: optax.ScalarOrSchedule,
  plan: PrivacyPlan,
  *,
  clip_norm: float,
  key: Array | None = None,
  axis_name: AxisName = None,
  clipping: str | PerMatrix = "global",
  b1: float = 0.9,
  b2: float = 0.999,
  floor: str = "constant",
  floor_scale: float = 0.5,
  adam_learning_rate: optax.ScalarOrSchedule | None = None,
  weight_decay: float = 0.0,
) -> chains.Optimizer:
  """PRISM: LoRA, clipped and noised in the tangent space of the rank-r matrices.

  Adapters are sibling leaves `lora_a` and `lora_b`, and must start at full rank: see
  `spectral_start` and `random_start`. Other leaves join the same clip, and are updated
  by Adam at `adam_learning_rate`, by default `learning_rate`. `scale_by_rank_adam`
  describes `floor` and `floor_scale`.
  """
  chains.check_betas(b1, b2)
  checks.hyperparameter("floor_scale", floor_scale)
  tau = noise_stddev(plan, clip_norm)
  return chains.chain(
    privatize(
      plan,
      clip_norm=clip_norm,
      key=key,
      axis_name=axis_name,
      clipping=clipping,
      coordinates=tangent_coordinates,
    ),
    chains.route(
      lora_factors,
      lift_to_factors(),
      scale_by_rank_adam(tau, b1=b1, b2=b2, floor=floor, floor_scale=floor_scale),
      chains.decay(add_decayed_factors, weight_decay),
      chains.descend(learning_rate),
      retract(),
      rest=chains.adam(tau, learning_rate, adam_learning_rate, weight_decay, b1, b2),
    ),
  )


def rate_by_weights(plan: PrivacyPlan, weight_rms: float, directions: int) -> float:
  """A rate in proportion to the weights, and higher the less noise there is to gather.

  `directions` is the sum of all adapters' ranks. Each takes a step of the same length.
  """
  strength = (min(signal(plan), _STRONGEST_SIGNAL) / directions) ** (1 / 3)
  rate = 3 * weight_rms * strength / math.sqrt(max(plan.steps, _FEWEST_STEPS))
  return float(f"{rate:.2g}")  # The same on a machine that rounds otherwise.


@method(
  adapters=True,
  full_rank=True,
  start_scale=0.1,
  rate=None,
  rate_by_weights=rate_by_weights,
  needs={"probes": "bias_correction"},
)
def prism_muon(
  learning_rate: optax.ScalarOrSchedule,
  plan: PrivacyPlan,
  *,
  clip_norm: float,
  key: Array | None = None,
  axis_name: AxisName = None,
  clipping: str | PerMatrix = "global",
  momentum: float = 0.6,
  newton_schulz: NewtonSchulz | None = None,
  match_adam_rms: bool = False,
  bias_correction: bool = False,
  probes: int | None = None,
  adam_learning_rate: optax.ScalarOrSchedule | None = None,
  adam_b1: float | None = None,
  weight_decay: float = 0.0,
) -> chains.Optimizer:
  """DP-Muon on PRISM's manifold: M ← βP(M) + g̃, and Z ← retract(Z − η·P(Q(M))).

  P projects on the tangent space at Z. The mechanism is that of `prism`, as are the
  start and the other leaves, and no step depends on the gauge. `bias_correction` is
  that of `dp_muon_bc`, and the other arguments are as there.
  """
  tau = noise_stddev(plan, clip_norm)
  return chains.chain(
    privatize(
      plan,
      clip_norm=clip_norm,
      key=key,
      axis_name=axis_name,
      clipping=clipping,
      coordinates=tangent_coordinates,
    ),
    chains.route(
      lora_factors,
      lift_to_factors(),
      tangent_momentum(momentum),
      scale_by_tangent_newton_schulz_bc(
        tau,
        momentum=momentum,
        probes=1 if probes is None else probes,
        settings=newton_schulz,
        key=key,
        axis_name=axis_name,
      )
      if bias_correction
      else scale_by_tangent_newton_schulz(newton_schulz),
      scale_tangent_to_adam_rms() if match_adam_rms else optax.identity(),
      chains.decay(add_decayed_factors, weight_decay),
      chains.descend(learning_rate),
      retract(),
      rest=chains.muon_s_adam(
        tau, learning_rate, adam_learning_rate, weight_decay, adam_b1
      ),
    ),
  )
