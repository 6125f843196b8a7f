"""Norms and sums of per-example gradients that are kept as outer products.

One example's gradient of a weight matrix is G = LᵀR, with a row of L and of R for each
of its T tokens. So ‖G‖² = ⟨LLᵀ, RRᵀ⟩, and Σ_i c_i·G_i is one matrix product.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from dpgeo import on_cpu
from dpgeo.trees import wide_dtype, widen

# Longer rows (a vocabulary) are summed in chunks, which shortens the worst-case chain
# of roundings from their length to about one chunk's.
_LONG_ROW, _CHUNK = 4096, 1024

# Added to each row's norm, for squares that underflow.
_TINY = 1e-12


class Product(NamedTuple):
  """LᵀR."""

  left: Float[Array, "*examples T m"]
  right: Float[Array, "*examples T n"]


class Lookup(NamedTuple):
  """LᵀR for a one-hot L, as from an embedding. All ids are in range."""

  ids: Int[Array, "*examples T"]
  right: Float[Array, "*examples T n"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OuterProducts:
  """G = product + lookup for each example: a tied embedding has both.

  Attributes:
    shape: the shape of the leaf.
    axes: the leaf's axes, in the order in which G's rows and then columns run.
  """

  product: Product | None
  lookup: Lookup | None
  shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
  axes: tuple[int, ...] = dataclasses.field(metadata={"static": True})

  def squared_norms(self, layers: int) -> Float[Array, "examples 1"]:
    """An upper bound on the square of what `weighted_sum` takes from each example."""
    assert layers == 1, "A leaf that is clipped layer by layer takes the dense route."
    return jnp.square(jax.vmap(_norm_bound)(self.product, self.lookup))[:, None]

  def weighted_sum(self, scale: Float[Array, "examples 1"]) -> Array:
    """Σ_i scale_i·G_i."""
    scale = scale[:, :, None]

    def kept(x: Array) -> Array:
      return jnp.where(scale > 0, x, 0)

    def scaled(x: Array) -> Array:
      return kept(scale * widen(x)).astype(x.dtype)

    if self.product is not None:
      left, right = self.product
      total = _sum_of_outer_products(kept(left), scaled(right))
    if self.lookup is not None:
      rows = scaled(widen(self.lookup.right))
      if self.product is None:
        total = jnp.zeros((self.shape[0], rows.shape[-1]), rows.dtype)
      total = total.at[self.lookup.ids].add(rows)
    return total.reshape([self.shape[a] for a in self.axes]).transpose(
      np.argsort(self.axes)
    )


def _sum_of_outer_products(
  left: Float[Array, "examples T m"], right: Float[Array, "examples T n"]
) -> Float[Array, "m n"]:
  if not on_cpu.in_bfloat16(left.dtype):
    return _einsum("etm,etn->mn", left, right)
  columns = jax.lax.collapse(left.transpose(2, 0, 1), 1, 3)
  return _einsum("mt,tn->mn", columns, jax.lax.collapse(right, 0, 2))


def _norm_bound(product: Product | None, lookup: Lookup | None) -> Float[Array, ""]:
  """√(‖G‖² + γM²) + uM for one example, where M = Σ_t ‖l_t‖‖r_t‖.

  When tokens' gradients nearly cancel, ⟨LLᵀ, RRᵀ⟩ is lost in rounding and can come out
  as zero for a large G. γM² is the worst case of that rounding: γ is the unit roundoff
  times the longest chain of additions. uM covers the rounding of the scaled R to its
  own type, which matters in bfloat16.
  """
  grams = []
  if product is not None:
    grams.append((_gram(product.left), _gram(product.right)))
  if lookup is not None:
    right_gram = _gram(lookup.right)
    same_row = lookup.ids[:, None] == lookup.ids[None, :]
    grams.append((same_row.astype(right_gram.dtype), right_gram))

  square = sum(_inner(left, right) for left, right in grams)
  if product is not None and lookup is not None:
    cross = widen(product.left[:, lookup.ids]), _gram(product.right, lookup.right)
    square += 2 * _inner(*cross)

  def row_norms(gram: Array) -> Array:
    return jnp.sqrt(jnp.diagonal(gram)) + _TINY

  mass = sum(jnp.sum(row_norms(left) * row_norms(right)) for left, right in grams)
  operands = tuple(product) if product is not None else (widen(lookup.right),)  # type: ignore[union-attr]
  chain = sum(_additions(x.shape[-1]) for x in operands)
  chain += 2 * sum(len(left) for left, _ in grams) + 16
  gamma = chain * _roundoff(wide_dtype(square))
  slack = _roundoff(operands[-1].dtype) * mass
  return jnp.sqrt(jnp.maximum(square, 0) + gamma * jnp.square(mass)) + slack


def _gram(
  x: Float[Array, "T d"], y: Float[Array, "S d"] | None = None
) -> Float[Array, "T S"]:
  y = x if y is None else y
  if x.shape[1] <= _LONG_ROW:
    return _einsum("td,sd->ts", x, y)

  size = _chunk(x.shape[1])

  def chunks(z: Array) -> Array:
    return jnp.pad(z, ((0, 0), (0, -z.shape[1] % size))).reshape(len(z), -1, size)

  parts = _einsum("tcd,scd->cts", chunks(x), chunks(y))
  return jax.lax.optimization_barrier(parts).sum(axis=0)


def _chunk(length: int) -> int:
  """If possible a divisor of `length`, since padding copies the operand."""
  return next((n for n in range(_CHUNK, 0, -128) if length % n == 0), _CHUNK)


def _additions(length: int) -> int:
  size = _chunk(length)
  return length if length <= _LONG_ROW else size + math.ceil(length / size)


def _inner(x: Float[Array, "T S"], y: Float[Array, "T S"]) -> Float[Array, ""]:
  """⟨X, Y⟩, by rows and then over rows. The barrier keeps XLA from merging the two."""
  return jax.lax.optimization_barrier(jnp.sum(x * y, axis=1)).sum()


def _einsum(subscripts: str, x: Array, y: Array) -> Array:
  """Exact products of the operands, added up in at least float32."""
  wide = jnp.promote_types(wide_dtype(x), wide_dtype(y))
  return jnp.einsum(subscripts, x, y, precision="highest", preferred_element_type=wide)


def _roundoff(dtype: jnp.dtype) -> float:
  return float(jnp.finfo(dtype).eps) / 2
