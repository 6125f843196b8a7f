"""--config, which takes a bundled name or a path, and its --config.field overrides."""

import importlib.resources
import re
from pathlib import Path

from absl import flags
from ml_collections import ConfigDict, config_flags

from dpgeo import checks
from dpgeo.training.config import check_field

from . import command


def parse_with_config(
  values: flags.FlagValues, arguments: list[str], usage: str | None
) -> ConfigDict:
  """Like `command.parse`, with --config added. Returns the overridden config."""
  path, others = _split(arguments)
  # ml-collections takes only paths, and wants the config before its overrides.
  arguments = [f"--config={path}", *others] if path else others
  config_flags.DEFINE_config_file(
    "config",
    help_string=f"{', '.join(_bundled())}, or the path of a config file.",
    flag_values=values,
    sys_argv=["dpgeo", *arguments],
  )
  try:
    command.parse(values, arguments, usage, ["config"])
  except checks.UsageError:
    raise
  except Exception as error:  # A config file can raise anything.
    cause = " ".join(f"{type(error).__name__}: {error}".split())
    raise checks.UsageError(
      f"{path} did not load ({cause}). Its get_config() must return "
      "dpgeo.training.default_config(), with existing fields set to their own types."
    ) from error
  return values.config


def _split(arguments: list[str]) -> tuple[str | None, list[str]]:
  """The config's path, and the other arguments, whose overrides are known to exist."""
  path, others, rest = None, [], iter(arguments)
  overridden = False
  for argument in rest:
    flag, equals, value = argument.partition("=")
    if flag in ("--config", "-config"):
      path = _path(value if equals else next(rest, ""))
      continue
    if override := re.fullmatch(r"--?(?:no)?config\.(.*)", flag):
      check_field(override[1])
      overridden = True
    others.append(argument)
  if overridden and path is None:
    raise checks.UsageError(
      "Missing --config, whose fields are overridden. See --help."
    )
  return path, others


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
