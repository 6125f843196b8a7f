"""Orbax checkpoints of a run's state, with the notes that go with them."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from dpgeo import checks
from dpgeo.training.step import RunState
from dpgeo.trees import path_name

FORMAT_VERSION = 1


class Checkpoints:
  """The two newest checkpoints in a folder. Each appears whole or not at all.

  Arrays are stored under their paths in the state, so that reading them needs no class.
  """

  def __init__(self, folder: Path) -> None:
    self._folder = folder.resolve()  # Orbax refuses relative paths.
    options = ocp.CheckpointManagerOptions(
      max_to_keep=2, enable_async_checkpointing=False, cleanup_tmp_directories=True
    )
    self._manager = ocp.CheckpointManager(self._folder, options=options)

  def save(self, step: int, state: RunState, notes: dict[str, Any]) -> None:
    """Stores the state after `step` steps."""
    items = ocp.args.Composite(
      state=ocp.args.StandardSave(_by_name(state)),
      notes=ocp.args.JsonSave({"format_version": FORMAT_VERSION, **notes}),
    )
    self._manager.save(step, args=items, force=True)

  def notes(self) -> dict[str, Any] | None:
    """The newest checkpoint's notes, or None if there is no checkpoint."""
    if self._manager.latest_step() is None:
      return None
    notes = self._restore(notes=ocp.args.JsonRestore())
    if notes["format_version"] > FORMAT_VERSION:
      raise checks.UsageError(
        f"{self._folder} has format {notes['format_version']}, from a newer dpgeo. "
        "Upgrade dpgeo to resume this run."
      )
    return notes

  def restore(self, like: RunState) -> RunState:
    """The newest checkpoint's state."""
    template = _by_name(like)
    arrays = self._restore(state=ocp.args.StandardRestore(template))
    return jax.tree.unflatten(jax.tree.structure(like), [arrays[n] for n in template])

  def close(self) -> None:
    """Releases Orbax's threads."""
    self._manager.close()

  def _restore(self, **item: Any) -> Any:
    step = self._manager.latest_step()
    try:
      (value,) = self._manager.restore(step, args=ocp.args.Composite(**item)).values()
    except Exception as error:  # Orbax and TensorStore raise many kinds.
      raise checks.UsageError(
        f"The checkpoint {self._folder / str(step)} cannot be read "
        f"({type(error).__name__}). Move it away to resume from the one before."
      ) from error
    return value


@contextlib.contextmanager
def open_checkpoints(folder: Path) -> Iterator[Checkpoints]:
  """`Checkpoints`, closed on the way out."""
  with contextlib.closing(Checkpoints(folder)) as checkpoints:
    yield checkpoints


def _by_name(state: RunState) -> dict[str, jax.Array]:
  return {path_name(path): x for path, x in jax.tree.leaves_with_path(state)}
