"""Shows what a run would do, without weights, privacy spent or a file written."""

import itertools
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from dpgeo.privacy.sampler import padded_rows
from dpgeo.training import build
from dpgeo.training.config import check_config
from dpgeo.training.job import Job
from dpgeo.training.microbatching import LESS_MEMORY, capacity, count_bytes
from dpgeo.training.progress import say
from dpgeo.training.step import make_step, outline_state

_SHOWN = 3


def dry_run(config: ConfigDict, *, data_dir: str | Path | None = None) -> None:
  """Prints the plan, the first records as the model will see them, and the memory."""
  check_config(config)
  job = Job.prepare(config, data_dir, split_secret=config.seed)
  print(f"\nThe first records (private), cut to {job.train.max_length} tokens:")
  for number in range(1, min(_SHOWN, len(job.train)) + 1):
    print(f"\nRecord {number}: {job.train.lengths[number]} tokens")
    print(_show(job, number))
  say("\nCompiling the step, to find its memory.")
  print(_memory(job))


def _show(job: Job, number: int) -> str:
  ids, is_target = job.train.take(np.array(number)).cut(job.train.lengths[number])
  lines = []
  for target, run in itertools.groupby(range(len(ids)), is_target.__getitem__):
    text = job.outline.vocabulary.decode(ids[list(run)].tolist(), special=True)
    quoted = json.dumps(text, ensure_ascii=False)  # Shows each space and line break.
    lines.append(f"  {'learns' if target else 'reads '} {quoted}")
  return "\n".join(lines) or "  No target is left of it."


def _memory(job: Job) -> str:
  state, base = outline_state(
    lambda: build.blank(job.config, job.outline.pretrained.model),
    job.recipe(job.rate),
    job.mesh,
  )
  lot = np.zeros((padded_rows(job.plan), *job.members.shape[1:]), np.int32)
  longest = job.microbatches(state, base)[-1]
  step: Any = make_step(job.recipe, (longest,), job.mesh)
  batch = job.batch(lot, np.zeros(len(lot), bool))
  working = step.lower(state, base, *batch, job.rate).compile().memory_analysis()
  parts = {
    "frozen weights": count_bytes(base),
    "trained weights and optimizer": count_bytes(state),
    "a lot's tokens": count_bytes(batch),
    f"a microbatch of {longest}": working.temp_size_in_bytes,
  }
  needed, available = sum(parts.values()), capacity()
  device = f"{'each' if job.mesh else 'the'} {jax.default_backend().upper()}"
  lines = [f"\nMemory on {device}: {needed / 1e9:.2f} GB"]
  lines += [f"  {value / 1e9:7.2f} GB  {name}" for name, value in parts.items()]
  if available and needed > available:
    lines.append(f"Warning: it has {available / 1e9:.1f} GB. {LESS_MEMORY}")
  return "\n".join(lines)
