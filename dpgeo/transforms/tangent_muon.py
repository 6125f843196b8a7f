"""Muon's links on the manifold of the rank-r matrices.

All go between `lift_to_factors` and `retract`, where an update is a step of the
balanced factors. Leaves that are not LoRA factors pass through.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from dpgeo import checks
from dpgeo.geometry import fixed_rank, tangent
from dpgeo.geometry.fixed_rank import Pair
from dpgeo.geometry.newton_schulz import NewtonSchulz, debiased
from dpgeo.privacy import devices
from dpgeo.transforms.adapters import (
  get_pairs,
  map_adapters,
  map_steps,
  per_adapter,
  required,
  set_pairs,
)
from dpgeo.transforms.batching import numbered
from dpgeo.transforms.muon import adam_size
from dpgeo.transforms.probes import with_probes
from dpgeo.trees import Tree


class TangentMomentumState(NamedTuple):
  """For each adapter, the momentum as a step of the factors at which it was taken."""

  factors: list[Pair]
  mu: list[Pair]


def tangent_momentum(momentum: float) -> optax.GradientTransformation:
  """M ← βP(M) + g, where P carries M to the present tangent space by projecting it."""
  checks.hyperparameter("momentum", momentum, 1)

  def carry(factors: Pair, step: Pair, old: Pair, mu: Pair) -> tuple[Pair, Pair]:
    at = fixed_rank.locate(factors)
    carried = tangent.transport(old, mu, at)
    return at.factors(), optax.tree.add_scale(step, momentum, carried)

  def init(params: Tree) -> TangentMomentumState:
    pairs = get_pairs(params)
    return TangentMomentumState(*optax.tree.zeros_like((pairs, pairs)))

  def update(
    updates: Tree, state: TangentMomentumState, params: Tree = None
  ) -> tuple[Tree, TangentMomentumState]:
    new = map_adapters(carry, get_pairs(required(params)), get_pairs(updates), *state)
    factors, mu = map(list, zip(*new, strict=True))
    return set_pairs(updates, mu), TangentMomentumState(factors, mu)

  return optax.GradientTransformation(init, update)


def scale_by_tangent_newton_schulz(
  settings: NewtonSchulz | None = None,
) -> optax.GradientTransformation:
  """M ← P(Q(M)) for each adapter's tangent vector, through its 2r×2r core."""
  chosen = settings or NewtonSchulz()

  def orthogonalize(factors: Pair, step: Pair) -> Pair:
    return tangent.orthogonalize(fixed_rank.locate(factors), step, chosen)

  return per_adapter(orthogonalize)


def scale_by_tangent_newton_schulz_bc(
  noise_stddev: float,
  *,
  momentum: float = 0.0,
  probes: int = 1,
  settings: NewtonSchulz | None = None,
  key: Array | None = None,
  axis_name: devices.AxisName = None,
) -> optax.GradientTransformation:
  """`scale_by_newton_schulz_bc` for tangent vectors. Its probes are tangent, too."""
  probes = checks.integer("probes", probes)
  chosen = settings or NewtonSchulz()

  def update(updates: Tree, params: Tree, rho: Array, draw: Array) -> Tree:
    def debias(factors: Pair, step: Pair, number: Array) -> Pair:
      (m, r), n = step.a.shape, len(step.b)
      own = jax.random.fold_in(draw, number)
      u = jax.random.normal(own, (probes, m + n, r), step.a.dtype)
      u *= jnp.asarray(rho, u.dtype)
      lifted = jax.vmap(fixed_rank.lift, (None, 0))(factors, Pair(u[:, :m], u[:, m:]))
      at = fixed_rank.locate(factors)
      return debiased(lambda x: tangent.orthogonalize(at, x, chosen), step, lifted)

    numbers = numbered([pair.a for pair in get_pairs(updates)])
    return map_steps(debias, updates, params, numbers)

  return with_probes(update, noise_stddev, momentum, key, axis_name)


def scale_tangent_to_adam_rms() -> optax.GradientTransformation:
  """Y ← 0.2·√max(m, n)·Y, the size that `scale_to_adam_rms` gives an m×n matrix."""

  def scale(_: Pair, step: Pair) -> Pair:
    return optax.tree.scale(adam_size((len(step.a), len(step.b))), step)

  return per_adapter(scale)
