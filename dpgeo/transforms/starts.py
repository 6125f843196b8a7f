"""Starting points for PRISM, which needs every adapter to have full rank."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from dpgeo import checks
from dpgeo.geometry import fixed_rank, starts
from dpgeo.transforms.adapters import find_adapters, get_pairs, set_pairs
from dpgeo.trees import Tree, widen

_LEAST_SINGULAR_VALUE = 1e-6


def spectral_start(
  weight: Float[Array, "*layers m n"], rank: int
) -> dict[str, Float[Array, "..."]]:
  """`lora_a` and `lora_b` whose product is the best rank-r approximation of `weight`.

  Subtract that product from the frozen weight, so that the model starts unchanged. If
  the adapter is scaled by α/r, pass `weight` divided by that scale.
  """
  start = jnp.vectorize(
    lambda w: tuple(starts.spectral(w, rank)), signature="(m,n)->(m,r),(n,r)"
  )
  a, b = start(widen(weight))
  return {"lora_a": a, "lora_b": b.mT}


def random_start(
  params: Tree, key: Array, *, singular_value: float = starts.RANDOM_SINGULAR_VALUE
) -> Tree:
  """`params` with each adapter replaced by a small random one of full rank.

  This changes each adapted weight by a matrix with r singular values `singular_value`.
  Subtract it from the frozen weight if the model must start exactly unchanged.
  """
  checks.number("singular_value", singular_value, _LEAST_SINGULAR_VALUE)

  def draw(key: Array, like: fixed_rank.Pair) -> fixed_rank.Pair:
    *stack, m, rank = like.a.shape
    start = functools.partial(
      starts.random, m=m, n=like.b.shape[-2], rank=rank, singular_value=singular_value
    )
    for _ in stack:
      start = jax.vmap(start)
    return start(jax.random.split(key, tuple(stack)))

  pairs = get_pairs(params)
  return set_pairs(params, list(map(draw, jax.random.split(key, len(pairs)), pairs)))


def check_start(params: Tree) -> None:
  """Refuses an adapter off the manifold, where PRISM would stall or give NaN."""
  names, pairs = [adapter.name for adapter in find_adapters(params)], get_pairs(params)
  for a, b in pairs:
    starts.check_rank(a.shape[-1], a.shape[-2], b.shape[-2])

  def check(pairs: list[fixed_rank.Pair]) -> None:
    for name, pair in zip(names, pairs, strict=True):
      least = _least_singular_value(pair)
      if not least >= _LEAST_SINGULAR_VALUE:
        cause = (
          f"has a singular value of {least:.2g}, below {_LEAST_SINGULAR_VALUE:g}"
          if np.any(pair.b)
          else "starts from lora_b = 0"
        )
        raise checks.UsageError(
          f"The adapter {name!r} {cause}, but PRISM needs lora_a @ lora_b to have full "
          "rank. Start from dpgeo.random_start(params, key) or "
          "dpgeo.spectral_start(weight, rank)."
        )

  if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(pairs)):
    jax.debug.callback(check, pairs)
  else:
    check(pairs)


def _least_singular_value(pair: fixed_rank.Pair) -> float:
  a, b = (np.asarray(x, np.float64) for x in pair)
  if not (np.isfinite(a).all() and np.isfinite(b).all()):
    return np.nan
  core = np.linalg.qr(a).R @ np.linalg.qr(b).R.mT
  return float(np.linalg.svd(core, compute_uv=False).min())
