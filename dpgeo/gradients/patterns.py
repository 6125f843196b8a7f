"""Recognises a gradient as a sum of outer products, by walking back from its output."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import Array

from dpgeo.gradients.outer_products import Lookup, OuterProducts, Product
from dpgeo.gradients.program import Atom, Program


class Operand(NamedTuple):
  """One side of a term.

  Attributes:
    atom: where the program computes it.
    tokens: its axes that are summed over.
    carries: for each axis of the leaf that it supplies, its own axis.
  """

  atom: Any
  tokens: tuple[int, ...]
  carries: dict[int, int]

  def size(self) -> int:
    return math.prod(self.atom.aval.shape)

  def rows(self, value: Array) -> Array:
    """The value as a matrix with one row for each token."""
    free = [self.carries[axis] for axis in sorted(self.carries)]
    tokens = math.prod(value.shape[axis] for axis in self.tokens)
    return value.transpose(*self.tokens, *free).reshape(tokens, -1)


class Term(NamedTuple):
  """LᵀR, where L supplies the leaf's first axis. For a lookup, L holds the ids."""

  left: Operand
  right: Operand
  lookup_mode: jax.lax.GatherScatterMode | None = None


def find_terms(program: Program, gradient: Atom) -> list[Term] | None:
  """The terms that add up to `gradient`, or None if any part matches no pattern."""
  terms: list[Term] = []
  pending = [(gradient, tuple(range(gradient.aval.ndim)))]  # type: ignore[attr-defined]
  while pending:
    atom, axes = pending.pop()  # The atom's axis i is the leaf's axis axes[i].
    if (eqn := program.source(atom)) is None:
      return None
    match eqn.primitive.name:
      case "add_any":
        pending += [(operand, axes) for operand in eqn.invars]
      case "convert_element_type" if _is_real(eqn.invars[0]):
        pending.append((eqn.invars[0], axes))
      case "transpose":
        inverse = np.argsort(eqn.params["permutation"])
        pending.append((eqn.invars[0], tuple(axes[i] for i in inverse)))
      case "dot_general" if term := _product(eqn, axes):
        terms.append(term)
      case "scatter-add" if term := _lookup(program, eqn, axes):
        terms.append(term)
      case _:
        return None
  # Cross terms need every term to split the leaf's axes in the same way.
  return terms if len({frozenset(t.right.carries) for t in terms}) == 1 else None


def assemble(
  terms: list[Term], shape: tuple[int, ...], value: Callable[[Atom], Array]
) -> OuterProducts:
  """One example's gradient. Several uses of one weight become more tokens."""
  products, lookups = [], []
  for left, right, mode in terms:
    rows = right.rows(value(right.atom))
    if mode is None:
      products.append(Product(left.rows(value(left.atom)), rows))
    else:
      lookups.append(_in_range(value(left.atom).ravel(), rows, shape[0], mode))
  columns = sorted(terms[0].right.carries)
  axes = (*(axis for axis in range(len(shape)) if axis not in columns), *columns)
  return OuterProducts(_joined(products), _joined(lookups), shape, axes)


def _product(eqn: core.JaxprEqn, axes: tuple[int, ...]) -> Term | None:
  contracted, batched = eqn.params["dimension_numbers"]
  if any(batched) or not all(map(_is_real, eqn.invars)):
    return None
  leaf_axes, sides = iter(axes), []
  for atom, tokens in zip(eqn.invars, contracted, strict=True):
    free = [i for i in range(atom.aval.ndim) if i not in tokens]  # type: ignore[attr-defined]
    sides.append(Operand(atom, tuple(tokens), {next(leaf_axes): i for i in free}))
  if not all(side.carries and side.size() for side in sides):
    return None
  left, right = sorted(sides, key=lambda side: min(side.carries))
  return Term(left, right)


def _lookup(program: Program, eqn: core.JaxprEqn, axes: tuple[int, ...]) -> Term | None:
  """The gradient of `table[ids]`: whole rows, added into zeros."""
  table, ids, rows = eqn.invars
  shapes: list[tuple[int, ...]] = [atom.aval.shape for atom in eqn.invars]  # type: ignore[attr-defined]
  table_shape, ids_shape, rows_shape = shapes
  tokens = len(ids_shape) - 1
  window = tuple(range(tokens, len(rows_shape)))
  whole_rows = jax.lax.ScatterDimensionNumbers(window, (0,), (0,))
  if not (
    eqn.params["dimension_numbers"] == whole_rows
    and rows_shape[tokens:] == table_shape[1:]
    and window
    and math.prod(rows_shape)
    and axes[0] == 0
    and _is_real(rows)
    and _is_zeros(program, table)
  ):
    return None
  right = Operand(rows, tuple(range(tokens)), dict(zip(axes[1:], window, strict=True)))
  return Term(Operand(ids, (), {}), right, eqn.params["mode"])


def _is_zeros(program: Program, atom: Atom) -> bool:
  if isinstance(atom, core.Literal):
    return not np.any(atom.val)
  eqn = program.source(atom)
  keeps_zeros = ("broadcast_in_dim", "convert_element_type", "pvary")
  return bool(
    eqn and eqn.primitive.name in keeps_zeros and _is_zeros(program, eqn.invars[0])
  )


def _is_real(atom: Any) -> bool:
  return jnp.issubdtype(atom.aval.dtype, jnp.floating)


def _in_range(
  ids: Array, rows: Array, size: int, mode: jax.lax.GatherScatterMode
) -> Lookup:
  """Settles out-of-range ids once, so that the norm and the sum treat them alike."""
  ids = ids.astype(jnp.promote_types(ids.dtype, jnp.int32))
  if mode != jax.lax.GatherScatterMode.CLIP:
    rows = jnp.where(((ids >= 0) & (ids < size))[:, None], rows, 0)
  return Lookup(jnp.clip(ids, 0, size - 1), rows)


def _joined(parts: list[Any]) -> Any:
  """The parts as one, in bfloat16 only if all of it is: float16 would underflow."""
  if not parts:
    return None
  dtype = jnp.result_type(*(x for x in jax.tree.leaves(parts) if x.ndim == 2))
  if dtype != jnp.bfloat16:
    dtype = jnp.promote_types(dtype, jnp.float32)
  return jax.tree.map(
    lambda *xs: jnp.concatenate([_exactly(x, dtype) if x.ndim == 2 else x for x in xs]),
    *parts,
  )


def _exactly(x: Array, dtype: jnp.dtype) -> Array:
  """`x` in `dtype`, with the same value wherever it is used.

  XLA may skip a conversion to bfloat16 for one use and not for another, so that a norm
  would be of other values than the sum. It never skips `reduce_precision`.
  """
  if dtype != jnp.bfloat16:
    return x.astype(dtype)
  bits = jnp.finfo(dtype)
  rounded = jax.lax.reduce_precision(x.astype(jnp.float32), bits.nexp, bits.nmant)
  return rounded.astype(dtype)
