"""Times a few microbatches, from which a dry run estimates the whole."""

import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from dpgeo.training.batches import Units
from dpgeo.training.step import RunState
from dpgeo.trees import Tree

MICROBATCHES = 4
_FURTHER_BUCKET = 0.5  # Its compilation, as a share of the first's with the optimizer.


def step_and_microbatch(
  step: Callable[..., Any],
  state: RunState,
  frozen: Tree,
  units: Units,
  lot: np.ndarray,
  size: int,
) -> tuple[float, float]:
  """Seconds for a step whatever its batch, and for each `size` units of `lot`."""
  state = jax.tree.map(jax.numpy.copy, state)  # The step reuses its memory.

  def seconds(microbatches: int) -> float:
    nonlocal state
    batch = units.batch(lot, np.arange(len(lot)) < microbatches * size)
    start = time.perf_counter()
    state, _ = jax.block_until_ready(step(state, frozen, *batch, 1e-9))
    return time.perf_counter() - start

  # The first microbatch of all is slow, since it touches its memory for the first time.
  _, one, several = map(seconds, (1, 1, MICROBATCHES))
  each = max(several - one, 0) / (MICROBATCHES - 1)
  return max(one - each, 0), each


def all_compiled(seconds: float, buckets: int) -> float:
  """The time to compile a step of so many buckets, from that for one."""
  return seconds * (1 + _FURTHER_BUCKET * (buckets - 1))


def spoken(seconds: float) -> str:
  """A time in the unit that suits it."""
  if seconds < 100:
    return f"{seconds:.0f} s"
  return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
