"""One job in several processes, all of which run the same code in the same order."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from dpgeo import checks

_T = TypeVar("_T")


def is_first() -> bool:
  """Whether this is the process that writes and speaks."""
  return jax.process_index() == 0


def on_first(fn: Callable[[], _T]) -> _T:
  """Runs `fn` in the first process, and gives all its result, or its error.

  The result travels as JSON. `fn` must not compute on arrays that span processes.
  """
  if jax.process_count() == 1:
    return fn()
  multihost_utils.sync_global_devices("on_first")  # The others may still be reading.
  try:
    result = fn() if is_first() else None
  except Exception as error:  # Or the others would wait for ever.
    told = isinstance(error, checks.UsageError)
    _broadcast({"error": str(error) if told else f"Process 0 failed with {error!r}."})
    raise
  outcome = _broadcast({"result": result})
  if "error" in outcome:
    raise checks.UsageError(outcome["error"])
  return outcome["result"]


def _broadcast(value: Any) -> Any:
  text = json.dumps(value).encode()
  size = int(multihost_utils.broadcast_one_to_all(np.int32(len(text))))
  size = max(256, 1 << size.bit_length())  # Each size is compiled.
  words = np.frombuffer(text.ljust(size)[:size], np.uint32)
  return json.loads(multihost_utils.broadcast_one_to_all(words).tobytes())


def from_first(arrays: _T) -> _T:
  """The first process's own pytree of arrays."""
  alone = jax.process_count() == 1
  return arrays if alone else multihost_utils.broadcast_one_to_all(arrays)


def least(value: float) -> float:
  """The smallest of the processes' values, to float32's precision if several."""
  if jax.process_count() == 1:
    return value
  return float(multihost_utils.process_allgather(np.float32(value)).min())


def agree(value: Any) -> bool:
  """Whether every process has the same `value`, which JSON must leave as it is."""
  if jax.process_count() == 1:
    return True
  same = np.bool(on_first(lambda: value) == value)
  return bool(multihost_utils.process_allgather(same).all())


def to_host(x: Any) -> np.ndarray:
  """The whole of an array, in every process."""
  if isinstance(x, jax.Array) and not x.is_fully_addressable:
    return multihost_utils.process_allgather(x, tiled=True)
  return np.asarray(x)


def to_shards(x: Any, sharding: jax.sharding.Sharding) -> jax.Array:
  """An array that every process has, with only its own shard on each device."""
  if isinstance(x, jax.Array) and x.sharding.device_set == sharding.device_set:
    return jax.device_put(x, sharding)
  return jax.make_array_from_callback(np.shape(x), sharding, np.asarray(x).__getitem__)
