"""--config, which takes a bundled name or a path, and its --config.field overrides."""

import importlib.resources
import re
from pathlib import Path

from absl import flags
from ml_collections import config_flags

from dpgeo import checks
from dpgeo.training.config import check_field


def define_config(values: flags.FlagValues, arguments: list[str]) -> list[str]:
  """Defines --config, and returns `arguments` as ml-collections needs them.

  That is with the config first, and as a path.
  """
  config, others, rest = [], [], iter(arguments)
  for argument in rest:
    flag, equals, value = argument.partition("=")
    if flag in ("--config", "-config"):
      config = [f"--config={_path(value if equals else next(rest, ''))}"]
      continue
    if override := re.fullmatch(r"--?(?:no)?config\.(.*)", flag):
      check_field(override[1])
    others.append(argument)
  config_flags.DEFINE_config_file(
    "config",
    help_string=f"{', '.join(_bundled())}, or the path of a config file.",
    flag_values=values,
    sys_argv=["dpgeo", *config, *others],
  )
  return config + others if config else [a for a in others if "config." not in a]


def _bundled() -> dict[str, str]:
  entries = sorted(importlib.resources.files("dpgeo.configs").iterdir(), key=str)
  return {
    entry.name.removesuffix(".py"): str(entry)
    for entry in entries
    if entry.name.endswith(".py") and not entry.name.startswith("_")
  }


def _path(name: str) -> str:
  bundled = _bundled()
  if name in bundled:
    return bundled[name]
  if not Path(name).expanduser().is_file():
    raise checks.UsageError(
      f"--config={name!r} is neither a file nor a bundled config."
      f"{checks.suggestion(name, bundled)} Use a path, or one of: {', '.join(bundled)}."
    )
  return str(Path(name).expanduser())
