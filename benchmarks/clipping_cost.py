"""Times one-pass clipping against a non-private gradient of the same microbatch.

    python benchmarks/clipping_cost.py

The model has distilgpt2's shape and random weights, all of which are trained.
"""

import functools
import statistics
import time
from typing import Any

import jax
import numpy as np
from flax import nnx

import dpgeo
from dpgeo.data.tokens import Tokens
from dpgeo.evaluation.nll import example_loss
from dpgeo.models import Decoder, DecoderConfig

EXAMPLES, TOKENS, REPEATS = 16, 48, 5
DISTILGPT2 = DecoderConfig(
  vocab_size=50257,
  max_length=1024,
  width=768,
  layers=6,
  heads=12,
  kv_heads=12,
  head_dim=64,
  mlp_width=3072,
)


def main() -> None:
  model = Decoder(DISTILGPT2, rngs=nnx.Rngs(0))
  ids = np.random.default_rng(0).integers(0, 50257, (EXAMPLES, TOKENS + 1))
  batch = Tokens(ids, np.ones_like(ids, bool))
  plan = dpgeo.PrivacyPlan(
    num_examples=10_000, lot_size=EXAMPLES, steps=1, noise_multiplier=1.0, delta=1e-5
  )
  state = dpgeo.privatize(plan, clip_norm=0.1).init(model)

  def lot_loss(model: Decoder, batch: Tokens) -> Any:
    return jax.vmap(example_loss, (None, 0))(model, batch).sum()

  private = dpgeo.clipped_sum(example_loss, microbatch_size=EXAMPLES)
  routes = {
    "non-private": functools.partial(jax.jit(jax.grad(lot_loss)), model, batch),
    "one-pass": functools.partial(jax.jit(private), model, state, batch),
  }
  times: dict[str, list[float]] = {name: [] for name in routes}
  for _ in range(1 + REPEATS):  # Alternating, so that a busy machine slows both.
    for name, route in routes.items():
      start = time.perf_counter()
      jax.block_until_ready(route())
      times[name].append(time.perf_counter() - start)

  medians = {name: statistics.median(found[1:]) for name, found in times.items()}
  for name, seconds in medians.items():
    print(f"{name:12} {seconds:.2f} s  {seconds / medians['non-private']:.2f}×")


if __name__ == "__main__":
  main()
