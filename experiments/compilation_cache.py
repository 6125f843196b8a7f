"""Keeps compiled steps on disk, so that a second run starts without compiling."""

import os
from pathlib import Path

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
  except (OSError, RuntimeError):  # No home to write to. Every run then compiles.
    return
  jax.config.update("jax_compilation_cache_dir", str(folder))
  if values["jax_compilation_cache_max_size"] < 0:
    jax.config.update("jax_compilation_cache_max_size", _MOST_BYTES)
