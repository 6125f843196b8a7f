"""Products at full precision, and the small factorisations that the geometry needs."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def dot(*matrices: Array) -> Array:
  """The product, from the left. Accelerators would otherwise round to 8 or 11 bits."""
  return functools.reduce(functools.partial(jnp.matmul, precision="highest"), matrices)


def _unbatched_on_cpu(fn: Callable[[Array], Any]) -> Callable[[Array], Any]:
  """`fn`, which `vmap` batches on an accelerator but turns into a loop on a CPU.

  jaxlib 0.10's batched LAPACK calls wait on XLA's thread pool from inside it. As many
  of them at once as there are cores never return.
  """
  looped = jax.custom_batching.sequential_vmap(fn)
  return lambda x: jax.lax.platform_dependent(x, cpu=looped, default=fn)


svd = _unbatched_on_cpu(lambda x: jnp.linalg.svd(x, full_matrices=False))
eigh = _unbatched_on_cpu(lambda x: jnp.linalg.eigh(x))
qr = _unbatched_on_cpu(lambda x: jnp.linalg.qr(x))
_cholesky = _unbatched_on_cpu(lambda x: jnp.linalg.cholesky(x))


def cholesky_qr(
  a: Float[Array, "m r"],
) -> tuple[Float[Array, "m r"], Float[Array, "r r"]]:
  """A = QR with orthonormal Q and a positive diagonal in R, hence continuous in A.

  One pass squares the condition number. Three passes with a shifted Gram matrix first
  bring that down to where a last, exact one is accurate.
  """
  norms = jnp.linalg.norm(a, axis=0)
  identity = jnp.eye(len(norms), dtype=a.dtype)

  def refine(
    pair: tuple[Array, Array], shift: Array
  ) -> tuple[tuple[Array, Array], None]:
    q, r = pair
    gram = dot(q.T, q)
    step = _cholesky(gram + shift * jnp.trace(gram) * identity).T
    return (dot(q, triangular_inverse(step)), dot(step, r)), None

  shifts = 8 * jnp.finfo(a.dtype).eps * jnp.array([1, 1, 1, 0], a.dtype)
  return jax.lax.scan(refine, (a / norms[None, :], jnp.diag(norms)), shifts)[0]


@_unbatched_on_cpu
def triangular_inverse(r: Float[Array, "r r"]) -> Float[Array, "r r"]:
  """R⁻¹ for an upper triangular R."""
  return jax.scipy.linalg.solve_triangular(r, jnp.eye(len(r), dtype=r.dtype))


def pseudoinverse(x: Float[Array, "r r"]) -> Float[Array, "r r"]:
  """X⁺, for which singular values lost in the largest one's rounding are zero."""
  u, s, vt = svd(x)
  kept = s > len(s) * jnp.finfo(s.dtype).eps * s[0]
  return dot(vt.T * (kept / jnp.where(kept, s, 1))[None, :], u.T)


def polar(x: Float[Array, "r r"]) -> Float[Array, "r r"]:
  """The orthogonal matrix nearest to `x`."""
  u, _, vt = svd(x)
  return dot(u, vt)


def map_eigenvalues(
  fn: Callable[[Float[Array, " r"]], Float[Array, " r"]], x: Float[Array, "r r"]
) -> Float[Array, "r r"]:
  """f(X) for a positive semidefinite X."""
  values, vectors = eigh(x)
  return dot(vectors * fn(jnp.maximum(values, 0))[None, :], vectors.T)
