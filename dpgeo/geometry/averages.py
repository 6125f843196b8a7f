"""Weighted sums of low-rank matrices, in factors. No m×n matrix is formed."""

import jax.numpy as jnp
from jax.typing import ArrayLike

from dpgeo.geometry.fixed_rank import Pair
from dpgeo.geometry.linalg import dot, polar, qr, svd


def blend(old: Pair, new: Pair, weight: ArrayLike) -> Pair:
  """(1 − w)·old + w·new, cut to the rank of `old`."""
  left = jnp.hstack([(1 - weight) * old.a, weight * new.a])
  return truncate(Pair(left, jnp.hstack([old.b, new.b])), old.a.shape[1])


def truncate(factors: Pair, rank: int) -> Pair:
  """Balanced factors of the nearest matrix of that rank. Any may be rank deficient."""
  (q_a, r_a), (q_b, r_b) = qr(factors.a), qr(factors.b)
  u, s, vt = svd(dot(r_a, r_b.T))
  root, missing = jnp.sqrt(s[None, :rank]), ((0, 0), (0, max(rank - len(s), 0)))
  a, b = dot(q_a, u[:, :rank] * root), dot(q_b, vt[:rank].T * root)
  return Pair(jnp.pad(a, missing), jnp.pad(b, missing))


def rotated_onto(factors: Pair, target: Pair) -> Pair:
  """The same matrix, by the rotation of its factors that is nearest to `target`."""
  o = polar(dot(factors.a.T, target.a) + dot(factors.b.T, target.b))
  return Pair(dot(factors.a, o), dot(factors.b, o))
