"""The commands keep compiled steps where only their user can reach them."""

import os
import subprocess
import sys

SCRIPT = """
import jax
from dpgeo.experiments import compilation_cache

compilation_cache.enable()
jax.monitoring.register_event_listener(lambda event, **_: print(event))
jax.jit(lambda x: 2 * x)(1.0)
"""


def events(cache_home, **settings):
  environment = {k: v for k, v in os.environ.items() if "COMPILATION_CACHE" not in k}
  environment["XDG_CACHE_HOME"] = str(cache_home)
  environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
  return subprocess.check_output(
    [sys.executable, "-c", SCRIPT], env=environment | settings, text=True
  )


def test_a_second_process_does_not_compile(tmp_path):
  (tmp_path / "dpgeo" / "compiled").mkdir(parents=True)
  (tmp_path / "dpgeo" / "compiled" / "torn-cache").write_bytes(b"from a full disk")
  assert "cache_hits" not in events(tmp_path)
  assert "cache_hits" in events(tmp_path)
  assert (tmp_path / "dpgeo" / "compiled").stat().st_mode & 0o777 == 0o700


def test_jax_s_own_setting_wins(tmp_path):
  events(tmp_path, JAX_COMPILATION_CACHE_DIR=str(tmp_path / "own"))
  assert [path.name for path in tmp_path.iterdir()] == ["own"]


def test_a_home_that_cannot_be_written_is_no_error(tmp_path):
  (tmp_path / "file").touch()
  assert "cache_misses" not in events(tmp_path / "file")
