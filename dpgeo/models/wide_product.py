"""A product of bfloat16 operands with a float32 result, in the backward pass too.

JAX's own backward pass would multiply a float32 cotangent, and so run in float32. A
`custom_vjp` could round it first, but would rule out forward mode. The derivative is
therefore a primitive whose transpose does so. A gradient's program keeps no trace of
that primitive, only the plain products that one-pass clipping looks for.
"""

import functools
import string
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array


def wide_product(subscripts: str, x: Array, y: Array) -> Array:
  """An einsum of two operands, each of whose axes is in the other or in the result."""
  return _product(subscripts, _varying_with(y, x), _varying_with(x, y))


def _varying_with(other: Array, x: Array) -> Array:
  """Under `shard_map`, JAX then sums `x`'s gradient over the devices that share it."""
  own, others = (jax.typeof(z).manual_axis_type.varying for z in (x, other))
  return jax.lax.pcast(x, tuple(others - own), to="varying") if others - own else x


def _einsum(x: Array, y: Array, *, subscripts: str, like: Any = None) -> Array:
  """`like` is the type of the operand whose cotangent this is."""
  mesh = jax.sharding.get_abstract_mesh()
  placed = like is not None and mesh.explicit_axes
  result = jnp.einsum(
    subscripts,
    x.astype(jnp.bfloat16),
    y.astype(jnp.bfloat16),
    preferred_element_type=jnp.float32,
    out_sharding=like.sharding.spec if placed else None,
  )
  return result if like is None else result.astype(like.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _product(subscripts: str, x: Array, y: Array) -> Array:
  return _einsum(x, y, subscripts=subscripts)


@functools.partial(_product.defjvp, symbolic_zeros=True)
def _product_jvp(subscripts: str, primals: tuple, tangents: tuple) -> tuple:
  (x, y), (dx, dy) = (z.astype(jnp.bfloat16) for z in primals), tangents
  changes = [
    _change.bind(*operands, subscripts=subscripts)
    for operands in ((dx, y), (x, dy))
    if not any(isinstance(z, SymbolicZero) for z in operands)
  ]
  return _einsum(x, y, subscripts=subscripts), sum(changes[1:], changes[0])


def _axes(subscripts: str) -> list[str]:
  return subscripts.replace("->", ",").split(",")


def _to_left(back: Array, x: Any, y: Array, *, subscripts: str) -> Array:
  left, right, result = _axes(subscripts)
  return _einsum(back, y, subscripts=f"{result},{right}->{left}", like=x.aval)


def _to_right(back: Array, x: Array, y: Any, *, subscripts: str) -> Array:
  left, right, result = _axes(subscripts)
  return _einsum(x, back, subscripts=f"{left},{result}->{right}", like=y.aval)


def _batched(operands: tuple, dims: tuple, *, subscripts: str) -> tuple[Array, int]:
  *inputs, result = _axes(subscripts)
  new = min(set(string.ascii_letters) - set(subscripts))
  left, right = (
    axes if dim is None else axes[:dim] + new + axes[dim:]
    for axes, dim in zip(inputs, dims, strict=True)
  )
  return _change.bind(*operands, subscripts=f"{left},{right}->{new}{result}"), 0


def _result_type(x: Any, y: Any, *, subscripts: str) -> Any:
  einsum = functools.partial(_einsum, subscripts=subscripts)
  return jax.make_jaxpr(einsum)(x, y).out_avals[0]


_change = core.Primitive("wide_product")
_change.def_impl(_einsum)
_change.def_abstract_eval(_result_type)
mlir.register_lowering(_change, mlir.lower_fun(_einsum, multiple_results=False))
ad.defbilinear(_change, _to_left, _to_right)
batching.primitive_batchers[_change] = _batched
