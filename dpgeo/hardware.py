"""Names the machine that gave a figure."""

import contextlib
import os
import platform
import re
from pathlib import Path

import jax

from dpgeo import on_cpu


def describe() -> str:
  """The device, in a few words. It starts JAX, which then holds the device."""
  if not on_cpu.is_backend():
    return jax.devices()[0].device_kind
  cores = getattr(os, "sched_getaffinity", lambda _: range(os.cpu_count() or 1))(0)
  narrow = "with" if on_cpu.has_bfloat16() else "without"
  return f"{len(cores)} cores of {_processor()}, {narrow} bfloat16 instructions"


def _processor() -> str:
  with contextlib.suppress(OSError):
    if name := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
      return name[1]
  return platform.processor() or platform.machine()
