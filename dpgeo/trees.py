"""Small helpers for pytrees."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array

Tree: TypeAlias = Any


def path_names(path: jax.tree_util.KeyPath) -> tuple[str, ...]:
  """The dictionary keys, attributes and indices of a path, as strings."""
  return tuple(jax.tree_util.keystr((entry,), simple=True) for entry in path)


def path_name(path: jax.tree_util.KeyPath) -> str:
  """A path as `blocks.0.mlp.up.kernel`."""
  return ".".join(path_names(path))


def wide_dtype(x: Any) -> jnp.dtype:
  """float32, or float64 for a float64 array."""
  return jnp.promote_types(jnp.result_type(x), jnp.float32)


def widen(x: Any) -> Array:
  """`x` in at least float32."""
  return jnp.asarray(x, wide_dtype(x))
