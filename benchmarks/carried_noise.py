"""Ways to carry banded noise along as PRISM's frame moves, in cheap trials on E2E.

    python benchmarks/carried_noise.py DATA_DIR prism_muon --rate 0.06

The mechanism leaves its past noise as it is, in coordinates whose meaning drifts. After
each step, "turned" rotates that noise to fit the new frame best, and "projected"
projects it on the new frame. The trials are those of muon_e2e:bands. They are not
private, and dpgeo makes no claim for the ε of the two variants.
"""

import argparse
import dataclasses
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import optax

from dpgeo.configs import muon_e2e
from dpgeo.geometry.fixed_rank import Pair, frame
from dpgeo.geometry.linalg import dot, polar
from dpgeo.optimizers import METHODS
from dpgeo.settings.schema import Settings
from dpgeo.sweeps.cell import RATE, SCALE
from dpgeo.sweeps.manifest import cell_configs
from dpgeo.tasks.configured import train_with
from dpgeo.transforms.adapters import get_pairs, map_adapters, set_pairs

# From the overlap of an old basis with a new one, to the map of the coordinates.
Way = Callable[[jax.Array], jax.Array]
WAYS: dict[str, Way | None] = {"kept": None, "turned": polar, "projected": lambda m: m}


def carried(way: Way, old: Pair, new: Pair, noise: Pair) -> Pair:
  """The noise XQ_Bᵀ + Q_AYᵀ at the factors `old`, in the coordinates of `new`."""
  before, after = frame(old), frame(new)
  return Pair(
    dot(noise.a, way(dot(before.q_b.T, after.q_b))),
    dot(noise.b, way(dot(before.q_a.T, after.q_a))),
  )


def carrying(factory: Callable[..., Any], way: Way) -> Callable[..., Any]:
  """`factory`, with optimizers that carry their past noise after each step."""

  @functools.wraps(factory)
  def changed(*arguments: Any, **options: Any) -> Any:
    tx = factory(*arguments, **options)

    def update(updates: Any, state: Any, params: Any, **more: Any) -> Any:
      updates, state = tx.update(updates, state, params, **more)
      ends = get_pairs(params), get_pairs(optax.apply_updates(params, updates))

      def one_step(noise: Any) -> Any:
        carry = functools.partial(carried, way)
        return set_pairs(noise, map_adapters(carry, *ends, get_pairs(noise)))

      past = jax.vmap(one_step)(optax.tree.get(state, "past_noise"))
      return updates, optax.tree.set(state, past_noise=past)

    return optax.GradientTransformationExtraArgs(tx.init, update)

  return changed


def trial(settings: Settings, way: Way | None, data_dir: Path | None) -> float:
  """The validation NLL."""
  method = METHODS[name := settings.optimizer.name]
  if way:
    method = dataclasses.replace(method, factory=carrying(method.factory, way))
  with mock.patch.dict(METHODS, {name: method}), tempfile.TemporaryDirectory() as run:
    return train_with(settings, run, data_dir=data_dir)["eval_nll"]


def main() -> None:
  parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
  )
  parser.add_argument("data_dir", type=Path)
  parser.add_argument("optimizer", choices=["prism", "prism_muon"])
  parser.add_argument("--rate", type=float, nargs="+", required=True)
  parser.add_argument("--only", nargs="+", choices=WAYS, default=list(WAYS))
  args, sweep = parser.parse_args(), muon_e2e.sweep("bands")
  rows = cell_configs(muon_e2e.get_config("bands"), sweep)
  row = rows[f"method={args.optimizer}-bands"].replace({SCALE: sweep.scale_down})
  for way in args.only:
    for rate in args.rate:
      nll = trial(row.replace({RATE: rate}), WAYS[way], args.data_dir)
      print(f"{way}, rate {rate:g}: {nll:.3f}", flush=True)


if __name__ == "__main__":
  main()
