"""The papers' public data sets, from a folder of files or through TFDS.

Both routes give the same records in the same order.
"""

import functools
from typing import Any

from dpgeo.data.benchmarks import arithmetic, dart, e2e, glue
from dpgeo.data.benchmarks.sources import DataDir
from dpgeo.data.examples import Examples, Splits

BENCHMARKS = {"e2e": e2e, "dart": dart, "glue8": glue, "math": arithmetic}


def load(task: str, data_dir: DataDir) -> Splits:
  """The training and validation records."""
  read = BENCHMARKS[task].load
  return read(data_dir) if data_dir else _through_tfds(read)


def tests(task: str, data_dir: DataDir) -> dict[str, Examples]:
  """The records that tables report, under the name of each set."""
  read = BENCHMARKS[task].tests
  return read(data_dir) if data_dir else _through_tfds(read)


@functools.cache
def _through_tfds(read: Any) -> Any:
  """Once for all the runs of a sweep, since GLUE takes minutes."""
  return read(None)
