"""Products at full precision, and the small factorisations that the geometry needs."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def dot(*matrices: Array) -> Array:
  """The product, from the left. Accelerators would otherwise round to 8 or 11 bits."""
  return functools.reduce(functools.partial(jnp.matmul, precision="highest"), matrices)


def cholesky_qr(
  a: Float[Array, "m r"],
) -> tuple[Float[Array, "m r"], Float[Array, "r r"]]:
  """A = QR with orthonormal Q and a positive diagonal in R, hence continuous in A.

  One pass squares the condition number. Three passes with a shifted Gram matrix first
  bring that down to where a last, exact one is accurate.
  """
  norms = jnp.linalg.norm(a, axis=0)
  q, r = a / norms[None, :], jnp.diag(norms)
  identity = jnp.eye(len(r), dtype=a.dtype)
  shift = 8 * jnp.finfo(a.dtype).eps
  for relative_shift in (shift, shift, shift, 0):
    gram = dot(q.T, q)
    step = jnp.linalg.cholesky(gram + relative_shift * jnp.trace(gram) * identity).T
    q, r = dot(q, triangular_inverse(step)), dot(step, r)
  return q, r


def triangular_inverse(r: Float[Array, "r r"]) -> Float[Array, "r r"]:
  """R⁻¹ for an upper triangular R."""
  return jax.scipy.linalg.solve_triangular(r, jnp.eye(len(r), dtype=r.dtype))


def polar(x: Float[Array, "r r"]) -> Float[Array, "r r"]:
  """The orthogonal matrix nearest to `x`."""
  u, _, vt = jnp.linalg.svd(x)
  return dot(u, vt)


def map_eigenvalues(
  fn: Callable[[Float[Array, " r"]], Float[Array, " r"]], x: Float[Array, "r r"]
) -> Float[Array, "r r"]:
  """f(X) for a positive semidefinite X."""
  values, vectors = jnp.linalg.eigh(x)
  return dot(vectors * fn(jnp.maximum(values, 0))[None, :], vectors.T)
