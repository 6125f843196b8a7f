"""One loss for a group of records, such as a person's, which is clipped as a whole."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from dpgeo.trees import Tree


def mean_loss(
  loss: Callable[[Tree, Int[Array, ""]], Array], params: Tree, count: Int[Array, ""]
) -> Float[Array, ""]:
  """The mean of `loss(params, i)` over i < `count`, with that mean's gradient.

  The records are differentiated one after another, so memory is that of one record, and
  time follows `count` and not the size to which groups are padded.
  """
  fixed = jax.lax.stop_gradient(params)

  def add(i: Int[Array, ""], total: Tree) -> Tree:
    return optax.tree.add(total, jax.value_and_grad(loss)(fixed, i))

  zeros = jnp.float32(0), optax.tree.zeros_like(fixed)
  value, gradient = jax.lax.fori_loop(0, count, add, zeros)
  # JAX cannot differentiate such a loop. This term is zero, with the right gradient.
  linear = optax.tree.vdot(gradient, optax.tree.sub(params, fixed))
  return (value + linear) / jnp.maximum(count, 1)
