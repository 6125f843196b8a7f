"""DP-SGD and DP-Adam."""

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
from dpgeo.transforms.adam import scale_by_adam_bc, scale_by_adam_under


@method(normalized=False, rate=None)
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


@method(needs={"variance_floor": "subtract_noise"})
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

  Under a plan with bands, the step is m/(√max(v̂, τ²) + `eps`), so that the noise
  cancels. The same holds wherever another optimizer uses Adam.
  """
  chains.check_betas(b1, b2)
  checks.hyperparameter("eps", eps)
  tau = noise_stddev(plan, clip_norm)
  return chains.chain(
    privatize(
      plan, clip_norm=clip_norm, key=key, axis_name=axis_name, clipping=clipping
    ),
    scale_by_adam_bc(tau, b1=b1, b2=b2, floor=variance_floor)
    if subtract_noise
    else scale_by_adam_under(tau, b1=b1, b2=b2, eps=eps),
    chains.decay(optax.add_decayed_weights, weight_decay),
    chains.descend(learning_rate),
  )
