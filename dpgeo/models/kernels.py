"""softmax(QKᵀ)V under a causal mask: written out, or by cuDNN's fused kernel."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from dpgeo import checks
from dpgeo.models.layers import soft_cap
from dpgeo.models.products import contract, contract_to_float32

# From about this many tokens, a layer's scores outweigh its other activations.
_FUSED_FROM = 500

_Queries = Float[Array, "T heads d"]
_Keys = Float[Array, "kv_heads S d"]


class Scoring(NamedTuple):
  """The scores' factor and soft cap, and how many tokens a query sees."""

  scale: float
  cap: float | None
  window: int | None


def attend(
  q: _Queries, k: _Keys, v: _Keys, positions: Int[Array, " T"], scoring: Scoring
) -> _Queries:
  """Each query's mixture of the values up to its position."""
  whole = len(q) == k.shape[1]  # The positions are then 0 to T − 1.
  suited = whole and len(q) >= _FUSED_FROM and q.dtype == jnp.bfloat16
  if suited and scoring.cap is None and _fused_works(q.shape, k.shape, scoring):
    return fused(q, k, v, scoring)
  return written_out(q, k, v, positions, scoring)


def written_out(
  q: _Queries,
  k: _Keys,
  v: _Keys,
  positions: Int[Array, " T"],
  scoring: Scoring,
  held: Int[Array, "T S"] | None = None,
) -> _Queries:
  """Holds the float32 scores of every pair of tokens.

  `held` is each key's position, as each query sees it. By default they are in order.
  """
  held = jnp.arange(k.shape[1])[None, :] if held is None else held
  grouped = q.reshape(len(q), len(k), -1, q.shape[-1])
  scores = contract_to_float32("thgd,hsd->hgts", grouped, k, q.dtype)
  scores = soft_cap(scores * scoring.scale, scoring.cap)
  distance = positions[:, None] - held
  visible = (distance >= 0) & (distance < (scoring.window or k.shape[1]))
  weights = jax.nn.softmax(jnp.where(visible[None, None], scores, -jnp.inf))
  return contract("hgts,hsd->thgd", weights, v, q.dtype).reshape(q.shape)


def fused(q: _Queries, k: _Keys, v: _Keys, scoring: Scoring) -> _Queries:
  """Holds no scores on a GPU. Elsewhere it is JAX's stand-in for that kernel."""
  window = scoring.window if (scoring.window or len(q)) < len(q) else None
  return jax.nn.dot_product_attention(
    q,
    k.swapaxes(0, 1),
    v.swapaxes(0, 1),
    scale=scoring.scale,
    is_causal=True,
    local_window_size=None if window is None else (window - 1, 0),
    implementation="cudnn" if _on_gpu() else "xla",
  )


def _on_gpu() -> bool:
  return jax.default_backend() == "gpu"


@functools.cache
def _fused_works(
  queries: tuple[int, ...], keys: tuple[int, ...], scoring: Scoring
) -> bool:
  """Tries the kernel, whose limits vary with the GPU and with cuDNN's version."""
  if not _on_gpu():
    return False
  rng = np.random.default_rng(0)
  shapes = queries, keys, keys, queries
  inputs = [rng.normal(size=(2, *shape)).astype(jnp.bfloat16) for shape in shapes]
  inputs[3][:, :, 1:] = 0  # Only the first head is compared: all might not fit.

  def first_head(q: Any, k: Any, v: Any, mixed: Any) -> tuple[np.ndarray, ...]:
    return q[1:, :, :1], k[1:, :1], v[1:, :1], mixed[1:, :, :1]

  def plain(q: Array, k: Array, v: Array, scoring: Scoring) -> Array:
    return written_out(q, k, v, jnp.arange(len(q)), scoring)

  def run(kernel: Callable[..., Array], *inputs: np.ndarray) -> list[np.ndarray]:
    def both_ways(q: Array, k: Array, v: Array, back: Array) -> tuple[Array, ...]:
      mixed, pull = jax.vjp(functools.partial(kernel, scoring=scoring), q, k, v)
      return *pull(back), mixed

    # Compiled ahead of time, it runs even while the model is being traced.
    compiled = jax.jit(jax.vmap(both_ways)).lower(*inputs).compile()
    return [np.asarray(x, np.float32) for x in compiled(*inputs)]

  try:
    pairs = zip(
      first_head(*run(fused, *inputs)), run(plain, *first_head(*inputs)), strict=True
    )
  except (NotImplementedError, RuntimeError, ValueError) as error:
    fault = str(error).partition("\n")[0]
  else:
    if all(np.linalg.norm(x - y) <= 0.03 * np.linalg.norm(y) for x, y in pairs):
      return True
    fault = "It gave other values."
  checks.notify(f"Fused attention is off, so long records need more memory. {fault}")
  return False
