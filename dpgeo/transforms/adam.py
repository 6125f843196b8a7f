"""Adam, when it knows the noise in its gradients."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int

from dpgeo.privacy import levels
from dpgeo.trees import Tree


def scale_by_adam_under(
  noise_stddev: float, *, b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8
) -> optax.GradientTransformation:
  """Adam, or under correlated noise g ← m/(√max(v̂, τ²) + `eps`).

  Such noise cancels only between steps that scale it alike. This form is nearly linear
  in a coordinate that is mostly noise, and still limits the step of any other.

  Args:
    noise_stddev: τ, from `dpgeo.noise_stddev`.
    b1: decay of the first moment.
    b2: decay of the second moment.
    eps: added to the divisor.
  """
  if not levels.is_correlated(noise_stddev):
    return optax.scale_by_adam(b1, b2, eps)

  def divisors(nu: Tree, _: Array) -> Tree:
    return jax.tree.map(lambda v: jnp.sqrt(jnp.maximum(v, noise_stddev**2)) + eps, nu)

  return _dividing_by(divisors, noise_stddev, b1, b2)


def scale_by_adam_bc(
  noise_stddev: float, *, b1: float = 0.9, b2: float = 0.999, floor: float | None = None
) -> optax.GradientTransformation:
  """DP-AdamBC (arXiv 2312.14334): g ← m̂/√max(v̂ − τ², γ).

  Under a plan with bands, m takes the place of m̂.

  Args:
    noise_stddev: τ, from `dpgeo.noise_stddev`.
    b1: decay of the first moment.
    b2: decay of the second moment.
    floor: γ. By default τ²/10, so that no coordinate moves much more than three times
      as far as under Adam, whatever the clip norm.
  """
  gamma = max(noise_stddev**2 / 10, 1e-16) if floor is None else floor

  def divisors(nu: Tree, count: Array) -> Tree:
    variance = levels.in_second_moment(noise_stddev, b2, count)
    return jax.tree.map(lambda v: jnp.sqrt(jnp.maximum(v - variance, gamma)), nu)

  return _dividing_by(divisors, noise_stddev, b1, b2)


def first_moment(mu: Tree, b1: float, count: Int[Array, ""], tau: float) -> Tree:
  """m̂, or m under correlated noise.

  Bias correction weighs the first steps' noise more than the noise that cancels it.
  """
  return mu if levels.is_correlated(tau) else optax.tree.bias_correction(mu, b1, count)


def _dividing_by(
  divisors: Callable[[Tree, Array], Tree], tau: float, b1: float, b2: float
) -> optax.GradientTransformation:
  """Adam, with `divisors(v̂, count)` in place of √v̂."""
  adam = optax.scale_by_adam(b1, b2)

  def update(
    updates: Tree, state: Tree, params: Tree = None
  ) -> tuple[Tree, optax.OptState]:
    moments: Tree = adam.update(updates, state, params)[1]
    mu = first_moment(moments.mu, b1, moments.count, tau)
    nu = optax.tree.bias_correction(moments.nu, b2, moments.count)
    return optax.tree.div(mu, divisors(nu, moments.count)), moments

  return optax.GradientTransformation(adam.init, update)
