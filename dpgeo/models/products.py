"""Matrix products in the compute type, in the form that each device runs fastest."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from dpgeo import on_cpu
from dpgeo.models.wide_product import wide_product


def contract(subscripts: str, x: Array, y: Array, dtype: DTypeLike) -> Array:
  """An einsum of operands in `dtype`. float32 is exact on accelerators too.

  On a CPU the result of a bfloat16 product is float32; `on_cpu` says why.
  """
  if on_cpu.in_bfloat16(dtype):
    return wide_product(subscripts, x, y)
  precision = "highest" if jnp.dtype(dtype) == jnp.float32 else None
  return jnp.einsum(subscripts, x.astype(dtype), y.astype(dtype), precision=precision)


def contract_to_float32(subscripts: str, x: Array, y: Array, dtype: DTypeLike) -> Array:
  """`contract`, with a result that is not rounded to `dtype`. Its derivatives are.

  JAX's own would make the backward pass's products, and their operands, float32.
  """
  if jnp.dtype(dtype).itemsize >= 4 or on_cpu.is_backend():
    return contract(subscripts, x, y, dtype).astype(jnp.float32)
  return _unrounded(subscripts, x.astype(dtype), y.astype(dtype))


def between_products(dtype: DTypeLike) -> DTypeLike:
  """The type of `contract`'s result."""
  return jnp.float32 if on_cpu.in_bfloat16(dtype) else dtype


def _accumulated(subscripts: str, x: Array, y: Array) -> Array:
  return jnp.einsum(subscripts, x, y, preferred_element_type=jnp.float32)


_unrounded = jax.custom_jvp(_accumulated, nondiff_argnums=(0,))


@_unrounded.defjvp
def _unrounded_jvp(subscripts: str, primals: tuple, tangents: tuple) -> tuple:
  _, change = jax.jvp(functools.partial(jnp.einsum, subscripts), primals, tangents)
  return _unrounded(subscripts, *primals), change.astype(jnp.float32)
