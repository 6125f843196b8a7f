"""The truncated SVD is that of float64, whether or not its quick route is proved."""

import functools

import jax
import numpy as np
import pytest

from dpgeo.geometry import fixed_rank
from dpgeo.geometry.truncation import by_subspace_iteration, truncated_svd
from tests.helpers import assert_close, normal

RANK = 32


def core(values, step):
  """The retraction's core after a step whose blocks have about that spectral norm."""
  m = step / 11 * normal(0, 2 * RANK, 2 * RANK)
  m[RANK:, RANK:] = 0
  m[:RANK, :RANK] += np.diag(values)
  return m


def hidden():
  """The leading block is invariant, and a larger value lies outside it."""
  return np.float32(np.diag([*np.linspace(2, 1, RANK), 1.5, *np.zeros(RANK - 1)]))


QUICK = [
  core(np.linspace(10, 2, RANK), 0.0),
  core(np.linspace(10, 2, RANK), 0.02),
  core(np.linspace(10, 2, RANK), 0.5),
  core(np.ones(RANK), 0.1),
  core(np.geomspace(1, 1e-3, RANK), 1e-4),
]
SLOW = [core(np.ones(RANK), 30.0), core(np.geomspace(1, 1e-6, RANK), 1e-2), hidden()]


def best(m, rank):
  u, s, vt = np.linalg.svd(np.float64(m))
  return u[:, :rank] * s[:rank] @ vt[:rank]


def test_it_equals_float64():
  cores = np.stack([*QUICK, *SLOW])
  found = jax.jit(jax.vmap(functools.partial(truncated_svd, rank=RANK)))(cores)
  for m, u, s, v in zip(cores, *jax.device_get(found), strict=True):
    assert_close(np.float64(u) * s @ v.T, best(m, RANK), 2e-5)
    assert_close(u.T @ u, np.eye(RANK))
    assert (np.diff(s) <= 0).all()


def test_small_steps_are_proved_and_nothing_doubtful_is():
  cores = np.stack([*QUICK, SLOW[0], hidden(), 0 * hidden(), np.nan * hidden()])
  _, proved = jax.jit(jax.vmap(lambda m: by_subspace_iteration(m, RANK)))(cores)
  assert proved.tolist() == [True] * len(QUICK) + [False] * 4


@pytest.mark.parametrize("size", [1e-3, 1.0])
def test_a_retraction_at_rank_32(size):
  factors = fixed_rank.Pair(normal(0, 90, RANK), normal(1, 120, RANK))
  step = fixed_rank.Pair(size * normal(2, 90, RANK), size * normal(3, 120, RANK))
  (a, b), (new_a, new_b) = jax.tree.map(np.float64, before_and_after(factors, step))
  expected = best(a @ b.T + step.a @ b.T + a @ step.b.T, RANK)
  assert_close(new_a @ new_b.T - a @ b.T, expected - a @ b.T, 2e-6 / size + 1e-5)


@jax.jit
def before_and_after(factors, step):
  point = fixed_rank.locate(factors)
  return point.factors(), fixed_rank.retract(point, step).factors()
