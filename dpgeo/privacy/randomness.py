"""Secrets, and the separate random streams that derive from them.

Whoever knows the noise secret can subtract the noise. Secrets therefore come from the
operating system and fill the whole key; `jax.random.key(seed)` would keep 32 bits.
"""

import contextlib
import contextvars
import enum
import secrets
from collections.abc import Iterator
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jaxtyping import Array, Key, UInt32

from dpgeo import checks, processes
from dpgeo.trees import Tree

# A key's raw words, which any checkpoint format can hold.
Secret: TypeAlias = UInt32[Array, "2"]

_ONE_MECHANISM = contextvars.ContextVar("one_mechanism", default=False)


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


def shared_secret() -> UInt32[np.ndarray, "2"]:
  """The first process's `os_secret`. Every process must ask for it."""
  return np.array(processes.on_first(lambda: os_secret().tolist()), np.uint32)


def shared_key() -> Key[Array, ""]:
  """A secret key that is the same in all processes. Each must call this, outside `jit`.

  It is for processes that run one step together, on global arrays. If each computed a
  sum of its own, their noise would cancel in the difference.
  """
  return jax.random.wrap_key_data(jnp.asarray(shared_secret()), impl="threefry2x32")


@contextlib.contextmanager
def one_mechanism() -> Iterator[None]:
  """Within this, the trainer's processes share new secrets with no key."""
  token = _ONE_MECHANISM.set(True)
  try:
    yield
  finally:
    _ONE_MECHANISM.reset(token)


def new_secret(key: Array | None, stream: Stream, params: Tree = None) -> Secret:
  """The secret of one stream: derived from `key`, or else fresh, even under `jit`.

  Under `vmap` over `params`, each member gets a fresh secret of its own.
  """
  check_key(key)
  if key is not None:
    return jax.random.bits(jax.random.fold_in(key, np.uint32(stream)), (2,), jnp.uint32)
  if jax.process_count() > 1:
    if not _ONE_MECHANISM.get():
      raise checks.UsageError(
        f"JAX runs in {jax.process_count()} processes, and each would draw its own "
        "noise. If they train one model on one mesh, pass key=dpgeo.shared_key()."
      )
    return jnp.asarray(shared_secret())
  traced = [x for x in jax.tree.leaves(params) if isinstance(x, jax.core.Tracer)]
  return _draw(sum(jnp.sum(x) for x in traced))


@jax.jit
def _draw(member: Array) -> Secret:
  shape = jax.ShapeDtypeStruct((2,), jnp.uint32)
  # Under a mesh, jit cannot return a callback's own result: hence the inversions.
  return ~io_callback(lambda _: ~os_secret(), shape, member)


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
