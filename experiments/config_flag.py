"""--config, which takes a bundled name or a path, and its --config.field overrides."""

import contextlib
import dataclasses
import functools
import importlib.resources
import inspect
import re
import runpy
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from absl import flags
from ml_collections import ConfigDict, config_flags

from dpgeo import checks
from dpgeo.training.config import check_field

from . import command

RUNS = Path("runs")


@dataclasses.dataclass(frozen=True)
class Source:
  """The file that --config names.

  Attributes:
    size: what followed a colon, which the file's functions take as their argument.
    overridden: the fields that other flags set.
  """

  path: Path
  size: str = ""
  overridden: tuple[str, ...] = ()

  @classmethod
  def named(cls, value: str) -> Self:
    """The source that NAME, PATH, NAME:SIZE or PATH:SIZE stands for."""
    name, _, size = value.partition(":")
    bundled = _bundled()
    path = bundled.get(name, Path(name).expanduser())
    if not path.is_file():
      raise checks.UsageError(
        f"--config={name!r} is neither a file nor a bundled config."
        f"{checks.suggestion(name, bundled)} Use a path, or one of: "
        f"{', '.join(bundled)}."
      )
    return cls(path, size)

  @property
  def name(self) -> str:
    """Such as prism_main-gpu. The default size is left out."""
    size = re.sub(r"\W+", "-", self.size).removesuffix("paper")
    return f"{self.path.stem}-{size}".rstrip("-")

  def default_workdir(self) -> Path:
    """Where its sweep goes."""
    return RUNS / self.name

  def declares(self, function: str) -> bool:
    """Whether the file has a function of that name."""
    return callable(self._globals.get(function))

  def call(self, function: str) -> Any:
    """Calls one of the file's functions, with the size if it takes one."""
    found = self._globals[function]
    sized = self.size and inspect.signature(found).parameters
    return found(self.size) if sized else found()

  @contextlib.contextmanager
  def blamed(self, remedy: str) -> Iterator[None]:
    """Turns whatever the file's code raises into one message."""
    try:
      yield
    except checks.UsageError:
      raise
    except Exception as error:
      cause = " ".join(f"{type(error).__name__}: {error}".split())
      raise checks.UsageError(
        f"{self.path} did not load ({cause}). {remedy}"
      ) from error

  @functools.cached_property
  def _globals(self) -> dict[str, Any]:
    return runpy.run_path(str(self.path))


def parse_with_config(
  values: flags.FlagValues, arguments: list[str], usage: str | None
) -> tuple[ConfigDict, Source]:
  """Like `command.parse`, with --config added. Returns the overridden config."""
  source, others = _split(arguments)
  # ml-collections takes only paths, and wants the config before its overrides.
  own = [f"--config={source.path}:{source.size}".rstrip(":")] if source else []
  config_flags.DEFINE_config_file(
    "config",
    help_string=f"{', '.join(_bundled())}, or the path of a config file.",
    flag_values=values,
    sys_argv=["dpgeo", *own, *others],
  )
  if source is None:
    command.parse(values, others, usage, ["config"])
  assert source is not None
  with source.blamed(
    "Its get_config() must return dpgeo.training.default_config(), with existing "
    "fields set to their own types, and take the size after a colon if there is one."
  ):
    source.call("get_config")  # So that its own message is not wrapped in absl's.
    command.parse(values, own + others, usage, [])
  return values.config, source


def _split(arguments: list[str]) -> tuple[Source | None, list[str]]:
  """The config's source, and the other arguments, whose fields are known to exist."""
  source, others, overridden, rest = None, [], [], iter(arguments)
  for argument in rest:
    flag, equals, value = argument.partition("=")
    if flag in ("--config", "-config"):
      source = Source.named(value if equals else next(rest, ""))
      continue
    if override := re.fullmatch(r"--?(?:no)?config\.(.*)", flag):
      check_field(override[1])
      overridden.append(override[1])
    others.append(argument)
  if source is not None:
    return dataclasses.replace(source, overridden=tuple(overridden)), others
  if overridden:
    raise checks.UsageError(
      "Missing --config, whose fields are overridden. See --help."
    )
  return None, others


def _bundled() -> dict[str, Path]:
  entries = sorted(importlib.resources.files("dpgeo.configs").iterdir(), key=str)
  return {
    entry.name.removesuffix(".py"): Path(str(entry))
    for entry in entries
    if entry.name.endswith(".py") and not entry.name.startswith("_")
  }
