"""The synthetic adapter Z = ABᵀ, and the plan, that PRISM's diagnostics share."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from dpgeo.privacy.noise import noise_stddev
from dpgeo.privacy.plan import PrivacyPlan

M, N, RANK = 48, 32, 4
TANGENT_DIMENSIONS = RANK * (M + N - RANK)

CLIP_NORM = 1.0
PLAN = PrivacyPlan(
  num_examples=10_000, lot_size=64, steps=1000, noise_multiplier=1.0, delta=1e-5
)
TAU = noise_stddev(PLAN, CLIP_NORM)


def balanced_factors(
  singular_values: Sequence[float] | Float[np.ndarray, " r"], rng: np.random.Generator
) -> tuple[Float[np.ndarray, "m r"], Float[np.ndarray, "n r"]]:
  """US^½ and VS^½ for random orthonormal U and V, in float64."""
  u, v = (np.linalg.qr(rng.normal(size=(rows, RANK))).Q for rows in (M, N))
  return u * np.sqrt(singular_values), v * np.sqrt(singular_values)


def as_leaves(a: np.ndarray, b: np.ndarray) -> dict[str, np.ndarray]:
  """Factors, or their gradients, as an optimizer takes them."""
  return {"lora_a": a.astype(np.float32), "lora_b": b.mT.astype(np.float32)}


def as_factors(leaves: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
  """The inverse of `as_leaves`, in float64."""
  return np.asarray(leaves["lora_a"], float), np.asarray(leaves["lora_b"], float).mT
