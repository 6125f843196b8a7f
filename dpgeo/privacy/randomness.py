"""Secrets, and the separate random streams that derive from them.

Whoever knows the noise secret can subtract the noise. Secrets therefore come from the
operating system and fill the whole key; `jax.random.key(seed)` would keep 32 bits.
"""

import enum
import secrets
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jaxtyping import Array, Key, UInt32

from dpgeo import checks

# A key's raw words, which any checkpoint format can hold.
Secret: TypeAlias = UInt32[Array, "2"]


class Stream(enum.IntEnum):
  """Each use of randomness has its own stream, so one key can safely serve several.

  The values lie above every step number, so a stream never shares a step's key.
  """

  NOISE = 2**31
  SAMPLING = 2**31 + 1
  PROBES = 2**31 + 2
  DROPOUT = 2**31 + 3


def os_secret() -> UInt32[np.ndarray, "2"]:
  """A whole key of the operating system's randomness."""
  return np.frombuffer(secrets.token_bytes(8), np.uint32)


def new_secret(key: Array | None, stream: Stream) -> Secret:
  """The secret of one stream: derived from `key`, or else fresh, even under `jit`."""
  if key is None:
    return io_callback(os_secret, jax.ShapeDtypeStruct((2,), jnp.uint32))
  check_key(key)
  return jax.random.bits(jax.random.fold_in(key, np.uint32(stream)), (2,), jnp.uint32)


def step_key(secret: Secret, step: Array | np.uint32) -> Key[Array, ""]:
  """The key of one step, which a resumed run derives again."""
  return jax.random.fold_in(jax.random.wrap_key_data(secret, impl="threefry2x32"), step)


def check_key(key: object) -> None:
  """Refuses a seed in place of a key, without repeating it."""
  if key is None:
    return
  if isinstance(key, jax.Array | np.ndarray):
    typed = jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    if key.ndim == 0 if typed else (key.ndim == 1 and key.dtype == np.uint32):
      return
  raise checks.UsageError(
    f"key must be one JAX random key, not {type(key).__name__}. Leave it out to draw a "
    "secret from the operating system; pass jax.random.key(seed) only in tests."
  )
