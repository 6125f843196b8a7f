"""Balanced factors of full rank, from which a fixed-rank method can start."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from dpgeo import checks
from dpgeo.geometry.fixed_rank import Pair
from dpgeo.geometry.linalg import dot, eigh, qr, svd

RANDOM_SINGULAR_VALUE = 0.01


@functools.partial(jax.jit, static_argnames="rank")
def spectral(weight: Float[Array, "m n"], rank: int) -> Pair:
  """Factors of the best rank-r approximation of `weight`.

  Where `weight` has a lower rank, the missing singular values are small, not zero.
  """
  check_rank(rank, *weight.shape)
  if weight.shape[0] > weight.shape[1]:
    b, a = spectral(weight.T, rank)
    return Pair(a, b)
  # The Gram matrix is the smaller problem, and resolves the top of the spectrum.
  u = eigh(dot(weight, weight.T))[1][:, : -rank - 1 : -1]
  v, s, rotation = svd(dot(weight.T, u))
  root = jnp.sqrt(jnp.maximum(s, 1e-4 * jnp.maximum(s[0], 1)))[None, :]
  return Pair(dot(u, rotation.T) * root, v * root)


@functools.partial(jax.jit, static_argnames=("m", "n", "rank"))
def random(key: Array, m: int, n: int, rank: int, singular_value: float) -> Pair:
  """Factors of a random matrix with r equal singular values."""
  check_rank(rank, m, n)
  a, b = (
    qr(jax.random.normal(k, (rows, rank), jnp.float32))[0]
    for k, rows in zip(jax.random.split(key), (m, n), strict=True)
  )
  return Pair(a * singular_value**0.5, b * singular_value**0.5)


def check_rank(rank: int, m: int, n: int) -> None:
  """Refuses a rank that an m×n matrix cannot have."""
  if checks.integer("rank", rank) > min(m, n):
    raise checks.UsageError(
      f"rank={rank} is more than a {m}×{n} matrix can have. Use at most {min(m, n)}."
    )
