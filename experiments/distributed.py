"""The flags that join several processes into one job."""

import jax
from absl import flags

from dpgeo import UsageError, checks

from .command import Flag

FLAGS: tuple[Flag, ...] = (
  (
    flags.DEFINE_string,
    "coordinator",
    None,
    "joins several processes: auto on a TPU pod or under Slurm, or else the "
    "HOST:PORT of process 0.",
  ),
  (flags.DEFINE_integer, "processes", None, "how many there are, unless auto."),
  (flags.DEFINE_integer, "process", None, "which this is, from 0, unless auto."),
)


def join(values: flags.FlagValues) -> bool:
  """Waits for the other processes, and says whether the flags name any.

  Several get no compilation cache by default. Only the first would fill its own, and
  on GPUs the others can wait for ever for its share of the autotuning.
  """
  address, count, own = values.coordinator, values.processes, values.process
  if (address, count, own) == (None, None, None):
    return False
  if values.dry_run:
    raise UsageError("A dry run is one process. Leave out --coordinator.")
  settings = {}
  if (address, count, own) != ("auto", None, None):
    host, _, port = (address or "").rpartition(":")
    if not (host and port.isdecimal()) or count is None or own is None:
      raise UsageError(
        "Give either --coordinator=auto alone, or --coordinator=HOST:PORT with "
        "--processes and --process."
      )
    if checks.integer("process", own, minimum=0) >= checks.integer("processes", count):
      raise UsageError(f"process={own} is not below processes={count}. Count from 0.")
    settings = {
      "coordinator_address": address,
      "num_processes": count,
      "process_id": own,
    }
    if host in ("localhost", "127.0.0.1", "[::1]"):  # JAX would listen to the world.
      settings["coordinator_bind_address"] = address
  try:
    jax.distributed.initialize(**settings)
  except (RuntimeError, ValueError) as error:
    raise UsageError(
      f"The processes did not join ({str(error).splitlines()[0]}). Start all of them, "
      "each with the same --coordinator=HOST:PORT and --processes."
    ) from error
  return True
