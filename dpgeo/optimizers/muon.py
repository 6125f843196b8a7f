"""DP-Muon and DP-MuonBC (Kim and Fan, arXiv 2605.12994)."""

import optax
from jaxtyping import Array

from dpgeo import checks
from dpgeo.geometry.newton_schulz import NewtonSchulz
from dpgeo.optimizers.method import method
from dpgeo.privacy.devices import AxisName
from dpgeo.privacy.mechanism import privatize
from dpgeo.privacy.noise import noise_stddev
from dpgeo.privacy.plan import PrivacyPlan
from dpgeo.privacy.rule import PerMatrix
from dpgeo.transforms import chains
from dpgeo.transforms.matrices import Hidden, Rule
from dpgeo.transforms.muon import (
  scale_by_newton_schulz,
  scale_by_newton_schulz_bc,
  scale_to_adam_rms,
)


@method()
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
  hidden: Rule = None,
  adam_learning_rate: optax.ScalarOrSchedule | None = None,
  adam_b1: float | None = None,
  weight_decay: float = 0.0,
) -> chains.Optimizer:
  """DP-Muon: M ← βM + g̃ and W ← W − η·Q(M) for hidden matrices; Adam for the rest.

  The paper's exact form is `clipping="per_matrix"` with
  `newton_schulz=NewtonSchulz(normalization="capped")`.

  Beyond the common arguments:
    momentum: β.
    newton_schulz: the map Q.
    match_adam_rms: scales Q(M) by 0.2·√max(m, n), so that Adam's rates carry over.
    hidden: chooses the hidden matrices, which are also the blocks of "per_matrix". By
      default it is `hidden_matrices`. Give patterns for their dotted names, such as
      "Conv_*, Dense_0.kernel" or "!Conv_0.*"; or a function from the parameters to a
      pytree of booleans, in which a `Matrices` also gives a leaf's shape.
    adam_learning_rate: the rate of the other leaves; by default `learning_rate`.
    adam_b1: their β₁; by default 0.9.
    weight_decay: decoupled, on every leaf.
  """
  matrices = Hidden(hidden)
  clipping = PerMatrix(matrices) if clipping == "per_matrix" else clipping
  tau = noise_stddev(plan, clip_norm)
  return chains.chain(
    privatize(
      plan, clip_norm=clip_norm, key=key, axis_name=axis_name, clipping=clipping
    ),
    matrices.route(
      chains.heavy_ball(momentum),
      scale_by_newton_schulz(newton_schulz),
      scale_to_adam_rms() if match_adam_rms else optax.identity(),
      chains.decay(optax.add_decayed_weights, weight_decay),
      chains.descend(learning_rate),
      rest=chains.muon_s_adam(
        tau, learning_rate, adam_learning_rate, weight_decay, adam_b1
      ),
    ),
  )


@method()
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
  hidden: Rule = None,
  adam_learning_rate: optax.ScalarOrSchedule | None = None,
  adam_b1: float | None = None,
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
  matrices = Hidden(hidden)
  clipping = PerMatrix(matrices) if clipping == "per_matrix" else clipping
  tau = noise_stddev(plan, clip_norm)
  return chains.chain(
    privatize(
      plan, clip_norm=clip_norm, key=key, axis_name=axis_name, clipping=clipping
    ),
    matrices.route(
      chains.heavy_ball(momentum),
      scale_by_newton_schulz_bc(
        tau,
        momentum=momentum if correct_for == "buffer" else 0.0,
        probes=1 if probes is None else probes,
        settings=newton_schulz,
        key=key,
        axis_name=axis_name,
      ),
      scale_to_adam_rms() if match_adam_rms else optax.identity(),
      chains.decay(optax.add_decayed_weights, weight_decay),
      chains.descend(learning_rate),
      rest=chains.muon_s_adam(
        tau, learning_rate, adam_learning_rate, weight_decay, adam_b1
      ),
    ),
  )
