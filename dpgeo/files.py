"""dpgeo's own files. A crash leaves the old one or the new one, never a part."""

import contextlib
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors.numpy

from dpgeo import checks


class WriteError(Exception):
  """A library could not write its files, and its own error gives no cause by type."""


def user_path(name: str | Path) -> Path:
  """A path that a user gave, with its ~ expanded."""
  try:
    return Path(name).expanduser()
  except RuntimeError:
    raise checks.UsageError(
      f"{name} names the home of a user who does not exist. Write ~/ for your own, or "
      "./~ for a name that begins with ~."
    ) from None


def write_whole(path: Path, content: str | bytes) -> None:
  """Replaces `path` by `content` in one step."""
  partial = path.with_name(f".{path.name}.partial")
  try:
    with partial.open("wb") as file:
      file.write(content.encode("utf-8") if isinstance(content, str) else content)
      file.flush()
      os.fsync(file.fileno())
    partial.replace(path)
  except OSError as error:
    with contextlib.suppress(OSError):
      partial.unlink()
    error.filename = str(path)
    raise


def write_json(path: Path, value: Any) -> None:
  """Writes strict JSON, which has no NaN or infinity."""
  text = json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False)
  write_whole(path, text + "\n")


def no_formula(text: str) -> str:
  """A CSV's cell. Spreadsheets would run one that starts like a formula."""
  is_number = re.fullmatch(r"[+-][0-9]+(\.[0-9]+)?", text)
  return f"'{text}" if re.match(r"\s*[=+\-@]", text) and not is_number else text


def write_tensors(
  path: Path, arrays: dict[str, Any], metadata: dict[str, str] | None = None
) -> None:
  """Writes a safetensors file, as readable as any other new file."""
  ordinary = path.with_name(".mode")
  ordinary.touch()
  safetensors.numpy.save_file(arrays, path, metadata=metadata)
  shutil.copymode(ordinary, path)  # safetensors would leave it to its owner alone.
  ordinary.unlink()


def publish(partial: Path, final: Path) -> None:
  """Renames a folder, once all that is in it would outlast a power cut."""
  for path in [*partial.rglob("*"), partial]:
    _sync(path)
  partial.rename(final)
  _sync(final.parent)


def sha256(path: Path) -> str:
  """Of a file's contents, in hexadecimal."""
  with path.open("rb") as file:
    return hashlib.file_digest(file, "sha256").hexdigest()


def joint_sha256(paths: Iterable[Path]) -> str:
  """Of these files' own digests, in order."""
  return hashlib.sha256(bytes.fromhex("".join(map(sha256, paths)))).hexdigest()


def _sync(path: Path) -> None:
  if os.name == "posix":
    descriptor = os.open(path, os.O_RDONLY)
    try:
      os.fsync(descriptor)
    finally:
      os.close(descriptor)


def read_json(path: Path) -> dict[str, Any]:
  """A file that a run or a sweep wrote."""
  try:
    if isinstance(stored := json.loads(path.read_bytes()), dict):
      return stored
    cause = "it is not a JSON object"
  except (OSError, ValueError, RecursionError) as error:
    cause = getattr(error, "strerror", None) or "it is not JSON"
  raise checks.UsageError(
    f"{path} cannot be read: {cause}. Restore it, or move {path.parent} away to start "
    "that again."
  )


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
  """`read_json`, for a file whose `format_version` is at most `newest`."""
  version = (stored := read_json(path)).get("format_version")
  if type(version) is not int or version < 1:
    raise checks.UsageError(
      f"{path} has no valid format_version. Use the file that dpgeo wrote."
    )
  if version > newest:
    raise checks.UsageError(
      f"{path} has format {version}, from a newer dpgeo. Upgrade dpgeo to open it."
    )
  return stored
