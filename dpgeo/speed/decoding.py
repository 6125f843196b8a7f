"""Beam search over a test set."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from dpgeo.models.decoding import Decoding, generate
from dpgeo.speed import measuring
from dpgeo.speed.models import random_model
from dpgeo.speed.workloads import Workload


def beam_search(workload: Workload) -> Iterator[dict[str, Any]]:
  """Five beams. Random weights never stop, so each text has its full length."""
  yield measuring.isolated(_decode, workload)


def _decode(workload: Workload) -> dict[str, Any]:
  length = 3 * workload.tokens // 7
  prompts = dataclasses.replace(workload, lot_size=workload.records).ids()[:, :length]
  decoding = Decoding(max_new_tokens=workload.tokens - length, beams=5)
  decode = functools.partial(
    generate, random_model(workload), decoding=decoding, batch_size=workload.lot_size
  )
  first = measuring.seconds(lambda: decode(prompts[: workload.lot_size].tolist()))
  return {
    "prompts": len(prompts),
    "tokens in each": length,
    "new tokens": decoding.max_new_tokens,
    "s for a first batch": first,
    "s for all, after it": measuring.seconds(lambda: decode(prompts.tolist())),
  }
