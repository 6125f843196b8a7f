"""Clocks, peak memory, and the fresh process in which each figure is taken."""

import multiprocessing
import re
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, TypeVar

import jax

from dpgeo import checks, on_cpu
from dpgeo.models.products import contract

_T = TypeVar("_T")


class Failed(Exception):
  """A measurement gave no figure. The message says why."""


def isolated(fn: Callable[..., _T], *arguments: Any) -> _T:
  """`fn(*arguments)` in a new process, with the device and its memory to itself."""
  with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
    try:
      return pool.submit(_reporting, fn, *arguments).result()
    except BrokenProcessPool:
      raise Failed("its process was killed, as for want of memory") from None


def _reporting(fn: Callable[..., _T], *arguments: Any) -> _T:
  try:
    return fn(*arguments)
  except (Failed, checks.UsageError):
    raise
  except ModuleNotFoundError as error:
    raise Failed(
      f'{error.name} is missing. In a clone, run pip install ".[peers]"'
    ) from None
  except Exception as error:  # One peer's fault must not cost the other figures.
    line = str(error).strip().partition("\n")[0]
    if re.search(
      "RESOURCE_EXHAUSTED|out of memory|can't allocate", line, re.IGNORECASE
    ):
      raise Failed("out of memory") from None
    raise Failed(f"{type(error).__name__}: {line}") from None


def seconds(fn: Callable[[], Any]) -> float:
  """The time until `fn`'s result is ready."""
  start = time.perf_counter()
  jax.block_until_ready(fn())
  return time.perf_counter() - start


def medians(
  fns: Sequence[Callable[[], Any]], *, fewest: int, patience: float = 10
) -> list[float]:
  """Each function's median time after a first call. Taking turns cancels drift.

  They run `fewest` times, and up to nine while each has had under `patience` seconds.
  """
  for fn in fns:
    seconds(fn)
  rounds: list[list[float]] = []
  while len(rounds) < fewest or (
    len(rounds) < 9 and sum(map(sum, rounds)) < patience * len(fns)
  ):
    rounds.append([seconds(fn) for fn in fns])
  return [statistics.median(times) for times in zip(*rounds, strict=True)]


def matmul_peak(dtype: str) -> float:
  """Operations a second in the fastest of a few large products of the model's kind."""
  side = 2048 if on_cpu.is_backend() else 8192
  x = jax.random.normal(jax.random.key(0), (side, side), dtype)
  product = jax.jit(lambda x: contract("ti,io->to", x, x, dtype))
  return 2 * side**3 / min(seconds(lambda: product(x)) for _ in range(10))


def compiled(fn: Any, *arguments: Any) -> tuple[Callable[..., Any], float]:
  """A jitted function's executable, and the seconds spent tracing and compiling it."""
  jax.config.update("jax_enable_compilation_cache", False)
  jax.clear_caches()
  start = time.perf_counter()
  return fn.lower(*arguments).compile(), time.perf_counter() - start


def host_bytes(field: str = "VmHWM") -> int | None:
  """This process's peak resident memory, or with "VmRSS" its present one, on Linux."""
  try:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
  except OSError:
    return None
  return found and 1024 * int(found[1])


def peak_bytes(on_device: int | None, host_before: int | None) -> int | None:
  """The accelerator's peak, or on a CPU what the process has grown by at most."""
  if on_device is not None:
    return on_device
  peak = host_bytes()
  return None if peak is None or host_before is None else peak - host_before


def jax_peak() -> int | None:
  """The most that JAX has held on its accelerator."""
  return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
