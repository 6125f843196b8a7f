"""What must stay the same when a run resumes."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dpgeo import checks, processes
from dpgeo.data.tokens import Corpus
from dpgeo.models import hub
from dpgeo.training.config import flatten
from dpgeo.training.job import Job
from dpgeo.training.microbatching import Microbatch
from dpgeo.version import __version__

# These change speed and reporting, not the result.
_FREE = (
  "mesh.",
  "test.",
  "train.buckets",
  "train.checkpoint_every",
  "train.diagnostics",
  "train.eval_every",
  "train.microbatch_size",
  "train.remat",
  "train.target_share",
)
# Files may move. Their contents are compared instead.
_PATHS = ("data.eval", "data.train", "model.name")


def identify(job: Job, model_folder: Path) -> dict[str, Any]:
  """A run's settings and fingerprints. Keep them private: a hash confirms a guess."""
  model = hashlib.sha256()
  for path in [model_folder / "config.json", *hub.weight_files(model_folder)]:
    with path.open("rb") as file:
      model.update(hashlib.file_digest(file, "sha256").digest())
  return {
    "settings": {k: v for k, v in flatten(job.config).items() if k not in _PATHS},
    "fingerprints": {
      "the model": model.hexdigest(),
      "the training data": _digest(job.train, job.members),
      "the held-out data": _digest(job.held_out),
    },
  }


def check_shared(
  current: dict[str, Any], job: Job, microbatches: Sequence[Microbatch]
) -> None:
  """Refuses processes that would not run one and the same mechanism."""
  parts = {
    "the settings": current["settings"],
    **current["fingerprints"],
    # Each process derives the lots and its part of the noise for itself.
    "their versions of dpgeo, JAX or NumPy": [
      __version__,
      jax.__version__,
      np.__version__,
    ],
    "jax_threefry_partitionable": jax.config.values["jax_threefry_partitionable"],
    "the plan": repr(job.plan),
    "the microbatches": repr(microbatches),
  }
  for name, value in parts.items():
    if not processes.agree(value):
      raise checks.UsageError(
        f"The processes differ in {name}. Give each the same command, files and setup."
      )


def check_resumable(
  stored: dict[str, Any], current: dict[str, Any], root: Path
) -> None:
  """Refuses to continue a run with other settings, data or weights."""
  changes = changed_settings(stored["settings"], current["settings"]) or [
    f"{name} has changed"
    for name, digest in stored["fingerprints"].items()
    if current["fingerprints"][name] != digest
  ]
  if changes:
    raise checks.UsageError(
      f"{root} holds an unfinished run, but {'; '.join(changes)}. Undo that to resume, "
      "or give a new --workdir."
    )


def changed_settings(stored: dict[str, Any], current: dict[str, Any]) -> list[str]:
  """A phrase for each setting that matters and differs."""
  return [
    f"{name} was {value!r} and is now {current.get(name)!r}"
    for name, value in stored.items()
    if shapes_result(name) and current.get(name) != value
  ]


def shapes_result(name: str) -> bool:
  """Whether a setting changes the trained model by more than rounding."""
  return not name.startswith(_FREE)


def _digest(corpus: Corpus | None, *more: np.ndarray) -> str:
  digest = hashlib.sha256()
  for array in (*corpus.tokens, corpus.ends, *more) if corpus else ():
    digest.update(array.data)
  return digest.hexdigest()
