"""`dpgeo`, as one of the processes of a test.

python -m tests.scaling.process [--die_after=STEP] train ...
"""

import functools
import itertools
import os
import signal
import sys

import jax
import numpy as np
from jax._src.lib import xla_client

from dpgeo.experiments import cli
from dpgeo.privacy import randomness
from dpgeo.training import loop


def fixed_secrets(first=0):
  """Stands in for the operating system, so that two runs can be compared."""
  counter = itertools.count(first)
  return lambda: np.array([next(counter), 7], np.uint32)


def main(arguments):
  jax.config.update("jax_num_cpu_devices", 2)
  runtime = xla_client._xla  # Gloo would listen on the address of the host's name.
  runtime.make_gloo_tcp_collectives = functools.partial(
    runtime.make_gloo_tcp_collectives, hostname="127.0.0.1"
  )
  # The second process's own secrets differ, and must go unused.
  randomness.os_secret = fixed_secrets(1000 * ("--process=1" in arguments))
  if arguments[0].startswith("--die_after="):
    last, save = int(arguments.pop(0).partition("=")[2]), loop.Loop.save

    def save_and_die(self, state):
      save(self, state)
      if loop.spent(state.optimizer).steps == last:
        os.kill(os.getpid(), signal.SIGKILL)

    loop.Loop.save = save_and_die
  return cli.main(arguments)


if __name__ == "__main__":
  sys.exit(main(sys.argv[1:]))
