"""A run's folder, which separates what may leave the building from what may not."""

import contextlib
import json
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from dpgeo import checks, files, processes


class RunFolder:
  """The paths of one run.

  Attributes:
    release: the weights and privacy.json, which the guarantee covers.
    private: checkpoints, which hold the secrets, and un-noised diagnostics.
  """

  def __init__(self, root: str | Path) -> None:
    self.root = Path(root).expanduser()
    self.release = self.root / "release"
    self.private = self.root / "private"
    self.split = self.private / "split.json"
    self.config = self.root / "config.json"
    self.results = self.root / "results.json"
    self.metrics = self.root / "metrics.jsonl"
    self.curves = self.root / "curves.png"
    self.checkpoints = self.private / "checkpoints"
    self.timing = self.private / "timing.json"
    self.scores = self.root / "scores.json"
    self.diverged = self.root / "diverged"  # A sweep's mark.

  def finished(self) -> bool:
    """Whether a run has ended here. results.json is the last thing that it writes."""
    report = self.release / "privacy.json"
    return all(path.exists() for path in (self.config, report, self.results))

  def stored_config(self) -> dict[str, Any]:
    """The run's settings, or none if only its release was copied here."""
    return read_json(self.config) if self.config.exists() else {}

  def stored_results(self) -> dict[str, Any]:
    """The results of a finished run."""
    return read_json(self.results)

  def split_secret(self) -> int:
    """The secret that drew this run's held-out records, or a new one."""
    if not self.split.exists():
      return secrets.randbits(128)
    return int(read_json(self.split)["secret"])

  def check_no_outputs(self) -> None:
    """Refuses to start a run over files that it cannot make again."""
    for path in (self.release, self.config, self.results, self.metrics, self.curves):
      if path.exists():
        raise checks.UsageError(
          f"{path} exists, but no checkpoint belongs to it. Give a new --workdir, so "
          "that nothing is overwritten."
        )

  @contextlib.contextmanager
  def claimed(self) -> Iterator[None]:
    """Creates the folder, and keeps every other run out of it."""
    try:
      self.private.mkdir(mode=0o700, parents=True, exist_ok=True)
      self.private.chmod(0o700)
      lock = filelock.FileLock(self.private / "lock").acquire(blocking=False)
    except filelock.Timeout:
      raise checks.UsageError(
        f"Another run is using {self.root}. Wait for it, or give a new --workdir."
      ) from None
    except OSError as error:
      raise checks.UsageError(
        f"Cannot write to {self.root}: {error.strerror}. Give another --workdir."
      ) from error
    with lock:
      yield

  def check_shared(self) -> None:
    """Refuses processes that do not all see the folder that the first has claimed."""
    mark = self.private / f"shared.{processes.on_first(lambda: secrets.token_hex(8))}"
    processes.on_first(mark.touch)
    shared = processes.agree(mark.exists())
    processes.on_first(mark.unlink)
    if not shared:
      raise checks.UsageError(
        f"The processes do not all see the same {self.root}. Give a --workdir on a "
        "file system that every host has mounted."
      )

  @contextlib.contextmanager
  def releasing(self) -> Iterator[Path]:
    """A folder to fill, which then becomes `release` in one step."""
    partial = self.private / "release.partial"
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    yield partial
    partial.rename(self.release)

  def write_metrics(self, history: list[dict[str, Any]]) -> None:
    """Replaces metrics.jsonl."""
    files.write_whole(self.metrics, "".join(json.dumps(row) + "\n" for row in history))

  def append_diagnostics(self, row: dict[str, Any]) -> None:
    """Adds a line of un-noised statistics."""
    with (self.private / "diagnostics.jsonl").open("a", encoding="utf-8") as file:
      file.write(json.dumps(row) + "\n")


def read_json(path: Path) -> dict[str, Any]:
  """A file that a run or a sweep wrote."""
  try:
    return json.loads(path.read_text(encoding="utf-8"))
  except (OSError, ValueError) as error:
    raise checks.UsageError(
      f"{path} cannot be read ({type(error).__name__}). Restore it, or move "
      f"{path.parent} away to start that again."
    ) from None
