"""Tells a matrix's signal from noise of a known size, by matrix products alone."""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from dpgeo.geometry.linalg import dot

# The gate on s² is centred a little above the edge, around which the largest singular
# values of noise scatter.
_MARGIN = 1.1
_SLOPE = 15 / 8  # Of one step towards the sign, at zero.
_SHARPENING_STEPS = 5
# Beyond, float32 loses the edge in the rounding of the largest singular value.
_MOST_LIFTING_STEPS = 24


def edge(m: int, n: int) -> float:
  """Where the singular values of an m×n standard normal matrix end."""
  return math.sqrt(m) + math.sqrt(n)


def shrink(
  m: Float[Array, "m n"], threshold: ArrayLike, strength: ArrayLike
) -> Float[Array, "m n"]:
  """M with its singular values up to `threshold` multiplied by 1 − `strength`.

  Those above 1.1 times the threshold are kept, and the gate is smooth in between. It is
  the projector (I + sign(MMᵀ/t² − I))/2, with the sign by Newton–Schulz.
  """
  if m.shape[0] > m.shape[1]:
    return shrink(m.T, threshold, strength).T
  gram, identity = dot(m, m.T), jnp.eye(len(m), dtype=m.dtype)
  least = jnp.maximum(jnp.linalg.norm(gram) / _SLOPE**_MOST_LIFTING_STEPS, 1e-30)
  x = gram / jnp.maximum(_MARGIN * jnp.square(threshold), least) - identity
  # Each lifting step undoes one factor of the scaling, so the gate's width hardly
  # depends on how far the signal stands out.
  lifts = jnp.ceil(jnp.log(jnp.maximum(jnp.linalg.norm(x), 1)) / math.log(_SLOPE))

  def step(_: Array, x: Array) -> Array:
    square = dot(x, x)
    return dot(x, 15 * identity + dot(square, 3 * square - 10 * identity)) / 8

  steps = jnp.where(lifts < 2 * _MOST_LIFTING_STEPS, lifts, 0).astype(jnp.int32)
  sign = jax.lax.fori_loop(0, steps + _SHARPENING_STEPS, step, x / _SLOPE**lifts)
  return m - jnp.asarray(strength, m.dtype) * dot((identity - sign) / 2, m)
