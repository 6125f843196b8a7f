"""The named optimizers. Each is `privatize`, followed by post-processing.

All take `learning_rate` (a number or a schedule), `plan`, and the arguments of
`privatize`: `clip_norm`, `key`, `axis_name` and `clipping`. Their `update` takes
per-example gradients with an optional `mask=`, or the result of `clipped_sum`.
"""

from collections.abc import Callable

import optax
from jaxtyping import Array

from dpgeo import checks
from dpgeo.geometry.newton_schulz import NewtonSchulz
from dpgeo.privacy.devices import AxisName
from dpgeo.privacy.mechanism import privatize
from dpgeo.privacy.noise import noise_stddev
from dpgeo.privacy.plan import PrivacyPlan
from dpgeo.privacy.rule import PerMatrix
from dpgeo.transforms import chains
from dpgeo.transforms.adam import scale_by_adam_bc
from dpgeo.transforms.adapters import lora_factors
from dpgeo.transforms.muon import (
  hidden_matrices,
  scale_by_newton_schulz,
  scale_by_newton_schulz_bc,
  scale_to_adam_rms,
)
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
from dpgeo.trees import Tree


def dp_sgd(
  learning_rate: optax.ScalarOrSchedule,
  plan: PrivacyPlan,
  *,
  clip_norm: float,
  key: Array | None = None,
  axis_name: AxisName = None,
  clipping: str | PerMatrix = "global",
  momentum: float | None = None,
  weight_decay: float = 0.0,
) -> chains.Optimizer:
  """DP-SGD: W ← W − η·(Σ clip(g_i) + σC·z)/b, with optional heavy-ball momentum."""
  return chains.chain(
    privatize(
      plan, clip_norm=clip_norm, key=key, axis_name=axis_name, clipping=clipping
    ),
    optax.identity() if momentum is None else chains.heavy_ball(momentum),
    chains.decay(optax.add_decayed_weights, weight_decay),
    chains.descend(learning_rate),
  )


def dp_adam(
  learning_rate: optax.ScalarOrSchedule,
  plan: PrivacyPlan,
  *,
  clip_norm: float,
  key: Array | None = None,
  axis_name: AxisName = None,
  clipping: str | PerMatrix = "global",
  b1: float = 0.9,
  b2: float = 0.999,
  eps: float = 1e-8,
  weight_decay: float = 0.0,
  subtract_noise: bool = False,
  variance_floor: float | None = None,
) -> chains.Optimizer:
  """DP-Adam, with decoupled weight decay.

  `subtract_noise=True` gives DP-AdamBC, which divides by √max(v̂ − τ², γ) in place of
  √v̂ + `eps`. γ is `variance_floor`, by default τ²/10.
  """
  chains.check_betas(b1, b2)
  tau = noise_stddev(plan, clip_norm)
  return chains.chain(
    privatize(
      plan, clip_norm=clip_norm, key=key, axis_name=axis_name, clipping=clipping
    ),
    scale_by_adam_bc(tau, b1=b1, b2=b2, floor=variance_floor)
    if subtract_noise
    else optax.scale_by_adam(b1, b2, eps),
    chains.decay(optax.add_decayed_weights, weight_decay),
    chains.descend(learning_rate),
  )


def dp_muon(
  learning_rate: optax.ScalarOrSchedule,
  plan: PrivacyPlan,
  *,
  clip_norm: float,
  key: Array | None = None,
  axis_name: AxisName = None,
  clipping: str | PerMatrix = "global",
  momentum: float = 0.95,
  newton_schulz: NewtonSchulz | None = None,
  match_adam_rms: bool = False,
  hidden: Callable[[Tree], Tree] | None = None,
  adam_learning_rate: optax.ScalarOrSchedule | None = None,
  weight_decay: float = 0.0,
) -> chains.Optimizer:
  """DP-Muon: M ← βM + g̃ and W ← W − η·Q(M) for hidden matrices; Adam for the rest.

  The paper's exact form is `clipping="per_matrix"` with
  `newton_schulz=NewtonSchulz(normalization="capped")`.

  Beyond the common arguments:
    momentum: β.
    newton_schulz: the map Q.
    match_adam_rms: scales Q(M) by 0.2·√max(m, n), so that Adam's rates carry over.
    hidden: maps the parameters to a pytree of booleans that marks the hidden matrices;
      by default `hidden_matrices`. They are also the blocks of "per_matrix".
    adam_learning_rate: the rate of the other leaves; by default `learning_rate`.
    weight_decay: decoupled, on every leaf.
  """
  hidden = hidden or hidden_matrices
  clipping = PerMatrix(hidden) if clipping == "per_matrix" else clipping
  return chains.chain(
    privatize(
      plan, clip_norm=clip_norm, key=key, axis_name=axis_name, clipping=clipping
    ),
    chains.route(
      hidden,
      chains.heavy_ball(momentum),
      scale_by_newton_schulz(newton_schulz),
      scale_to_adam_rms() if match_adam_rms else optax.identity(),
      chains.decay(optax.add_decayed_weights, weight_decay),
      chains.descend(learning_rate),
      rest=chains.adam(learning_rate, adam_learning_rate, weight_decay),
    ),
  )


def dp_muon_bc(
  learning_rate: optax.ScalarOrSchedule,
  plan: PrivacyPlan,
  *,
  clip_norm: float,
  key: Array | None = None,
  axis_name: AxisName = None,
  clipping: str | PerMatrix = "global",
  momentum: float = 0.95,
  newton_schulz: NewtonSchulz | None = None,
  match_adam_rms: bool = False,
  hidden: Callable[[Tree], Tree] | None = None,
  adam_learning_rate: optax.ScalarOrSchedule | None = None,
  weight_decay: float = 0.0,
  probes: int | None = None,
  correct_for: str = "buffer",
) -> chains.Optimizer:
  """DP-MuonBC: DP-Muon, less the O(ρ²) bias that noise causes in Q(M), at the same ε.

  Beyond the arguments of `dp_muon`:
    probes: J, the number of antithetic pairs; by default one. (The default is spelt
      None so that `optax.inject_hyperparams` leaves it alone.)
    correct_for: "buffer" takes ρ from all the noise in M, and "fresh" from this step's.
  """
  checks.choice("correct_for", correct_for, ("buffer", "fresh"))
  hidden = hidden or hidden_matrices
  clipping = PerMatrix(hidden) if clipping == "per_matrix" else clipping
  return chains.chain(
    privatize(
      plan, clip_norm=clip_norm, key=key, axis_name=axis_name, clipping=clipping
    ),
    chains.route(
      hidden,
      chains.heavy_ball(momentum),
      scale_by_newton_schulz_bc(
        noise_stddev(plan, clip_norm),
        momentum=momentum if correct_for == "buffer" else 0.0,
        probes=1 if probes is None else probes,
        settings=newton_schulz,
        key=key,
        axis_name=axis_name,
      ),
      scale_to_adam_rms() if match_adam_rms else optax.identity(),
      chains.decay(optax.add_decayed_weights, weight_decay),
      chains.descend(learning_rate),
      rest=chains.adam(learning_rate, adam_learning_rate, weight_decay),
    ),
  )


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
      rest=chains.adam(learning_rate, adam_learning_rate, weight_decay, b1, b2),
    ),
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
  weight_decay: float = 0.0,
) -> chains.Optimizer:
  """DP-Muon on PRISM's manifold: M ← βP(M) + g̃, and Z ← retract(Z − η·P(Q(M))).

  P projects on the tangent space at Z. The mechanism is that of `prism`, as are the
  start and the other leaves, and no step depends on the gauge. `bias_correction` is
  that of `dp_muon_bc`, and the other arguments are as there.
  """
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
        noise_stddev(plan, clip_norm),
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
      rest=chains.adam(learning_rate, adam_learning_rate, weight_decay),
    ),
  )
