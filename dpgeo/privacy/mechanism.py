"""The whole mechanism as one Optax link."""

import optax
from jaxtyping import Array

from dpgeo.privacy.clipping import clip_and_sum
from dpgeo.privacy.devices import AxisName
from dpgeo.privacy.noise import add_noise
from dpgeo.privacy.plan import PrivacyPlan
from dpgeo.privacy.rule import Coordinates, PerMatrix


def privatize(
  plan: PrivacyPlan,
  *,
  clip_norm: float,
  key: Array | None = None,
  axis_name: AxisName = None,
  clipping: str | PerMatrix = "global",
  coordinates: Coordinates | None = None,
) -> optax.GradientTransformationExtraArgs:
  """Turns per-example gradients into one private average: (Σ clip(g_i) + σC·z)/b.

  It comes first in a chain, and once. Any Optax transformation may follow.

  Args:
    plan: gives σ, b, the number of steps and any bands. Draw batches with
      `poisson_lots(plan)`.
    clip_norm: C, the bound on one example's whole contribution.
    key: makes the noise repeatable: a `secret_key()`, or in tests a JAX key, which is
      not cryptographic. By default each `init` takes a new secret from the operating
      system.
    axis_name: the `pmap` or `shard_map` axis over which a batch is split.
    clipping: "global", "per_matrix" or a `PerMatrix`; or "automatic", which scales each
      example by C/(‖g‖ + 0.01), so that C only multiplies the result.
    coordinates: given the parameters, returns a function that maps one example's
      gradient to the coordinates in which it is clipped and noised. Under a plan with
      bands, the past noise follows `tangent_coordinates` as they move.
  """
  return optax.chain(
    clip_and_sum(
      clip_norm,
      clipping=clipping,
      coordinates=coordinates,
      axis_name=axis_name,
      plan=plan,
    ),
    add_noise(
      plan, clip_norm=clip_norm, key=key, axis_name=axis_name, coordinates=coordinates
    ),
  )
