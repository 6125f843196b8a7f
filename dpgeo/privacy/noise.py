"""Gaussian noise on a clipped sum. Everything after it is post-processing."""

import collections
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int, UInt32

from dpgeo import checks
from dpgeo.privacy import bands, devices, gaussian, levels, randomness
from dpgeo.privacy.bands import BandedState
from dpgeo.privacy.clipping import ClippedSum, check_clip_norm
from dpgeo.privacy.plan import PrivacyPlan, check_plan, pack
from dpgeo.privacy.rule import Coordinates
from dpgeo.trees import Tree

# Names in a traced program for what enters and leaves the noise. They compute nothing.
ENTRANCE, EXIT = "dpgeo.before_noise", "dpgeo.after_noise"


class NoiseState(NamedTuple):
  """The mechanism's ledger. It holds the noise secret: never log or publish it."""

  count: Int[Array, ""]  # type: ignore[assignment]
  secret: randomness.Secret
  plan: UInt32[Array, "fields 2"]  # Exact, for the accountant.
  steps: Int[Array, ""]
  noise_multiplier: Float[Array, ""]
  clip_norm: Float[Array, ""]
  mismatched: Bool[Array, ""]  # Was it ever updated under another plan or bound?

  def __repr__(self) -> str:
    return f"NoiseState(count={self.count}, secret=<hidden>)"


def add_noise(
  plan: PrivacyPlan,
  *,
  clip_norm: float,
  key: Array | None = None,
  axis_name: devices.AxisName = None,
  coordinates: Coordinates | None = None,
) -> optax.GradientTransformationExtraArgs:
  """Releases a `ClippedSum`: g̃ = (sum + σC·z)/b with z ~ N(0, I).

  b is the expected batch size, since the drawn one is not public. σ and the last step
  are read from the state, so a restored state keeps to its own plan. A jitted step
  cannot raise: past the last step, or when the state was made for another sampling
  rate, bands or bound, the data contributes zero and `spent` raises. Under a plan with
  bands, z is the step's row of S⁻¹Z. See `privatize` for the arguments.
  """
  check_plan(plan)
  bound = check_clip_norm(clip_norm)
  randomness.check_key(key)
  if plan.noise_multiplier > 0 and math.isinf(bound):
    raise checks.UsageError(
      "clip_norm=inf gives no privacy, whatever the noise. Use a finite clip_norm, or "
      "turn the noise off as well with epsilon=inf."
    )
  bits = pack(plan)
  carrier = bands.carrier_of(coordinates)

  def init(params: Tree) -> NoiseState | BandedState:
    ledger = NoiseState(
      count=jnp.zeros((), jnp.int32),
      secret=randomness.new_secret(key, randomness.Stream.NOISE, params),
      plan=jnp.asarray(bits),
      steps=jnp.int32(plan.steps),
      noise_multiplier=jnp.float32(plan.noise_multiplier),
      clip_norm=jnp.float32(bound),
      mismatched=jnp.array(False),
    )
    if not plan.strategy:
      return ledger
    return bands.begin(ledger, plan.strategy, params, carrier)

  def update(
    updates: ClippedSum, state: NoiseState | BandedState, params: Tree = None, **_: Any
  ) -> tuple[Tree, NoiseState | BandedState]:
    _check_input(updates, bound)
    updates, state = checkpoint_name((updates, state), ENTRANCE)
    ledger = state.ledger if isinstance(state, BandedState) else state
    same_bands = len(ledger.plan) == len(bits)
    same_sampling = jnp.all(ledger.plan[:2] == bits[:2]) & same_bands  # N and b.
    matches = same_sampling & (ledger.clip_norm == jnp.float32(bound))
    allowed = matches & (ledger.count < ledger.steps)
    stddev = ledger.noise_multiplier * (bound if math.isfinite(bound) else 0.0)
    secret = devices.from_first_device(ledger.secret, axis_name)
    add = functools.partial(_noised, secret=secret, step=ledger.count)
    after = ledger._replace(
      count=optax.safe_increment(ledger.count), mismatched=ledger.mismatched | ~matches
    )

    total = jax.tree.map(lambda x: jnp.where(allowed, x, 0), updates.total)
    if isinstance(state, BandedState):
      if carrier:
        state = bands.moved(state, carrier, params, axis_name)
      noised, past = bands.correlated(add, total, stddev, state, ledger.count)
      after = state._replace(ledger=after, past_noise=past)
    else:
      noised = add(total, stddev)
    released = jax.tree.map(lambda x: x / plan.lot_size, noised)
    return released, checkpoint_name(after, EXIT)

  return optax.GradientTransformationExtraArgs(init, update)


def noise_stddev(plan: PrivacyPlan, clip_norm: float) -> float:
  """τ = σC/b, the standard deviation of the noise in each released coordinate.

  Under a plan with bands it is the root mean square over the steps. Given as it is to
  one of dpgeo's transformations, it also tells that of the noise's whole covariance.
  """
  check_plan(plan)
  bound, sigma = check_clip_norm(clip_norm), plan.noise_multiplier
  return levels.of(plan, sigma * bound / plan.lot_size) if sigma else 0.0


def fresh_noise(state: Tree) -> Tree:
  """An optimizer's `state` with a new secret, and the same count of steps.

  Two continuations of one state share their noise, which cancels in their difference.
  So call this on a restored state, and draw new batches, unless the steps that follow
  are an exact replay. Every process must call it, outside `jit`.

  Under a plan with bands, those batches must keep their groups: see `poisson_lots`. The
  state keeps its past noise, from which the last sums can be read, so it stays secret.
  """
  is_banded = lambda x: isinstance(x, BandedState)  # noqa: E731
  if any(map(is_banded, jax.tree.leaves(state, is_banded))):
    checks.notify(
      "This plan has bands, so ε holds only if the new batches keep their groups. Give "
      "poisson_lots the run's first key as group_key=, beside a new key= and start=."
    )
  return map_secret(randomness.renewed, state)


def map_secret(fn: Callable[[randomness.Secret], Array], state: Tree) -> Tree:
  """An optimizer's `state`, with `fn` of its noise's secret."""
  is_ledger = lambda x: isinstance(x, NoiseState)  # noqa: E731
  if not any(map(is_ledger, jax.tree.leaves(state, is_ledger))):
    raise checks.UsageError(
      "This state holds no privacy mechanism. Restore it with the state from tx.init "
      "as its template, so that it keeps its classes."
    )

  def renewed(ledger: NoiseState) -> NoiseState:  # nnx.Optimizer wraps each array.
    return ledger._replace(secret=jax.tree.map(fn, ledger.secret))

  return jax.tree.map(
    lambda x: renewed(x) if is_ledger(x) else x, state, is_leaf=is_ledger
  )


def _noised(total: Tree, stddev: Array, secret: randomness.Secret, step: Array) -> Tree:
  if randomness.is_cryptographic(secret):
    draws = gaussian.draws_like(secret, step, total)
    return jax.tree.map(lambda x, d: gaussian.perturb(x, stddev, d), total, draws)
  noise = _normal_like(randomness.step_key(secret, step), total)
  return jax.tree.map(lambda x, z: x + stddev * z, total, noise)


def _normal_like(key: Array, tree: Tree) -> Tree:
  """Standard normals from a JAX key. Stored runs rely on the order of the draws."""
  kinds = collections.Counter((x.shape, x.dtype) for x in jax.tree.leaves(tree))
  keys = jax.random.split(key, len(kinds))
  draws = {
    (shape, dtype): iter(jax.random.normal(own_key, (count, *shape), dtype))
    for own_key, ((shape, dtype), count) in zip(keys, kinds.items(), strict=True)
  }
  return jax.tree.map(lambda x: next(draws[x.shape, x.dtype]), tree)


def _check_input(updates: Any, bound: float) -> None:
  if not isinstance(updates, ClippedSum):
    raise checks.UsageError(
      f"add_noise takes a ClippedSum, not {type(updates).__name__}. Put clip_and_sum "
      "directly before it, or use dpgeo.privatize, which is both."
    )
  if updates.bound != bound:
    raise checks.UsageError(
      f"The sum was clipped to {updates.bound:g}, but the noise is for clip_norm="
      f"{bound:g}. Use one clip_norm, and the state from this optimizer's init."
    )
