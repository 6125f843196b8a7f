"""Keeps compiled steps on disk, so that a second run starts without compiling."""

import os
from pathlib import Path

import filelock
import jax

_MOST_BYTES = 2 * 10**9


def enable() -> None:
  """Uses dpgeo's folder, unless JAX's own settings name another or turn caching off.

  Only its owner may use the folder: whoever can write there can run code in a later
  run, and the programs' shapes tell something of the records' lengths.
  """
  values = jax.config.values
  if values["jax_compilation_cache_dir"] or not values["jax_enable_compilation_cache"]:
    return
  try:
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = root / "dpgeo" / "compiled"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if hasattr(os, "getuid") and folder.stat().st_uid != os.getuid():
      return
    folder.chmod(0o700)
    _drop_torn_entries(folder)
  except (OSError, RuntimeError):  # No home to write to. Every run then compiles.
    return
  jax.config.update("jax_compilation_cache_dir", str(folder))
  if values["jax_compilation_cache_max_size"] < 0:
    jax.config.update("jax_compilation_cache_max_size", _MOST_BYTES)


def _drop_torn_entries(folder: Path) -> None:
  """JAX dates an entry after writing it. One without a date blocks all later writes."""
  with filelock.FileLock(folder / ".lockfile", timeout=10):
    for entry in folder.glob("*-cache"):
      date = entry.with_name(f"{entry.name.removesuffix('-cache')}-atime")
      if not (date.exists() and date.stat().st_size):
        entry.unlink()
