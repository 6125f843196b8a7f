"""dpgeo's clipped sum beside its peers', each at its best microbatch size."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dpgeo.speed import jax_routes, measuring
from dpgeo.speed.workloads import Workload
from dpgeo.training.progress import say

ROUTES = (*jax_routes.ROUTES, "torch-non-private", "opacus-ghost", "opacus-hooks")


def compare(
  workload: Workload, backend: str, routes: Sequence[str] = ROUTES
) -> Iterator[dict[str, Any]]:
  """A row for each route."""
  lot = workload.lot_size
  sizes = [2**k for k in range(lot.bit_length()) if lot % 2**k == 0]
  for route in routes:
    try:
      # Written-out gradients of all weights leave room for few examples.
      heavy = not workload.ranks and route in (
        "optax-vmap",
        "jax-privacy",
        "opacus-hooks",
      )
      tokens = (800 if backend == "cpu" else 6400) // (4 if heavy else 1)
      start = min(sizes, key=lambda size: abs(size * workload.tokens - tokens))
      trial = functools.partial(_trial, route, workload, backend)
      # One example alone needs no batched product, which can be several times faster.
      size, best, tried = climb(trial, sizes, start, also=[1] if heavy else [])
    except measuring.Failed as error:
      yield {"route": route, "not measured": str(error)}
      continue
    yield {
      "route": route,
      "examples/s": lot / best["seconds"],
      "peak GB": best["peak"] and best["peak"] / 1e9,
      "compile s": best["compiling"],
      "microbatch": size,
      "tried": ", ".join(map(str, tried)),
    }


def climb(
  trial: Callable[[int], dict[str, Any]],
  sizes: Sequence[int],
  start: int,
  also: Sequence[int] = (),
) -> tuple[int, dict[str, Any], list[int]]:
  """A size that is faster than both its neighbours, its trial, and all that were tried.

  The search begins at the fastest of `start` and `also`. A size that does not fit
  counts as slowest. Any other failure ends the search.
  """
  found: dict[int, dict[str, Any] | None] = {}

  def seconds(i: int) -> float:
    if i not in found:
      try:
        found[i] = trial(sizes[i])
      except measuring.Failed as error:
        if "memory" not in str(error) or i == 0:
          raise
        found[i] = None
    return result["seconds"] if (result := found[i]) else float("inf")

  best = sizes.index(start)
  while seconds(best) == float("inf"):
    best -= 1
  best = min([best, *map(sizes.index, also)], key=seconds)
  for direction in (1, -1):
    while 0 <= (i := best + direction) < len(sizes) and seconds(i) < seconds(best):
      best = i
  return sizes[best], found[best] or {}, sorted(sizes[i] for i in found)


def _trial(route: str, workload: Workload, backend: str, size: int) -> dict[str, Any]:
  found = measuring.isolated(_measure, route, workload, size, backend)
  say(
    f"  {route}, {size} at once: {workload.lot_size / found['seconds']:.4g} examples/s"
  )
  return found


def _measure(route: str, workload: Workload, size: int, backend: str) -> dict[str, Any]:
  if route in jax_routes.ROUTES:
    return jax_routes.measure(route, workload, size)
  from dpgeo.speed import torch_routes

  return torch_routes.measure(route, workload, size, backend)
