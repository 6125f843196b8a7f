"""The `ConfigDict` that users write, and the one place where it is read."""

import dataclasses
import functools
import math
import typing
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict, FieldReference

from dpgeo import checks, source_code
from dpgeo.privacy.report import json_number
from dpgeo.settings import schema
from dpgeo.settings.schema import Settings
from dpgeo.settings.validation import validate

# The field's words, and the names under which they are stored.
ALIASES = {
  "privacy.batch_size": "privacy.lot_size",
  "data.user": "data.person",
  "data.max_records_per_user": "data.max_records_per_person",
}
# These take any field, for the user's own code.
_OPEN = ("task_options.", "optimizer.options.")
_CODE = "code"


class _Aliased(ConfigDict):
  """A section whose fields also answer to their `ALIASES`."""

  def __getitem__(self, key: str) -> Any:
    return super().__getitem__(_stored_key(key))

  def __setitem__(self, key: str, value: Any) -> None:
    super().__setitem__(_stored_key(key), value)

  def __contains__(self, key: object) -> bool:
    return super().__contains__(_stored_key(key))


def _stored_key(key: Any) -> Any:
  pairs = ((new.split(".")[1], old.split(".")[1]) for new, old in ALIASES.items())
  return dict(pairs).get(key, key)


def default_config() -> ConfigDict:
  """The settings that a config file starts from, locked against typos."""

  def entry(annotation: Any, default: Any) -> Any:
    if annotation == int | str | None:
      return FieldReference(default, object)
    # A reference keeps its type while it is unset.
    optional = default is None or type(None) in typing.get_args(annotation)
    kind = schema.plain_type(annotation)
    return FieldReference(default, kind) if optional and kind else default

  def section(values: Any) -> ConfigDict:
    entries: dict[str, Any] = {}
    for field in dataclasses.fields(values):
      value = getattr(values, field.name)
      if field.name == "declared":
        entries |= {n: entry(*x) for n, x in schema.declared_options().items()}
      elif dataclasses.is_dataclass(value):
        entries[field.name] = section(value)
      else:
        entries[field.name] = entry(field.type, value)
    aliased = isinstance(values, schema.Privacy | schema.Data)
    return (_Aliased if aliased else ConfigDict)(entries)

  config = section(Settings()).lock()
  for name in _OPEN:
    config[name.rstrip(".")].unlock()
  return config


def read(config: ConfigDict) -> Settings:
  """The config's checked values. A field that is newer than it has its default."""
  given = config.to_dict() if isinstance(config, ConfigDict) else {}
  given.pop(_CODE, None)
  for name in flatten(given):
    check_field(name)
  values, defaults = {}, default_config().to_dict()
  for field in dataclasses.fields(Settings):
    name, kind = field.name, field.type
    if not (isinstance(kind, type) and dataclasses.is_dataclass(kind)):
      values[name] = given.get(name, defaults[name])
      continue
    if name not in given:
      raise checks.UsageError(
        f"The config lacks {name!r}. Start from dpgeo.training.default_config()."
      )
    own = defaults[name]
    for key, value in given[name].items():
      stored = stored_name(f"{name}.{key}").split(".")[1]
      if stored != key and given[name].get(stored, value) != value:
        raise checks.UsageError(
          f"{name}.{key} and {name}.{stored} are two names for one setting, and the "
          "config gives them different values. Remove one."
        )
      # config.json has no infinity, and holds it as a text.
      as_text = value == "inf" and isinstance(own.get(stored), float)
      own[stored] = math.inf if as_text else value
    if kind is schema.Optimizer:
      own["declared"] = {
        option: own.pop(option) for option in schema.declared_options()
      }
    values[name] = kind(**own)
  return validate(Settings(**values))


def stored_name(name: str) -> str:
  """The name under which a field is stored."""
  return ALIASES.get(name, name)


def is_open(name: str) -> bool:
  """Whether this is a field for the user's own code, which need not exist yet."""
  return name.startswith(_OPEN)


def is_untyped(name: str) -> bool:
  """Whether a flag's text must say of which type the field's value is."""
  return is_open(name) or name == "privacy.bands"


def check_field(name: str) -> None:
  """Refuses a setting that does not exist, which would otherwise be ignored."""
  fields = [*flat_defaults(), *ALIASES]
  if name not in fields and not is_open(name):
    section = [f for f in fields if f.startswith(name.partition(".")[0] + ".")]
    raise checks.UsageError(
      f"The config has no field {name!r}.{checks.suggestion(name, fields)} Use one of: "
      f"{', '.join(section or fields)}."
    )


def assign(config: ConfigDict, name: str, value: Any) -> None:
  """Sets the field with this dotted name."""
  check_field(name)
  if is_open(name):
    section, _, field = name.rpartition(".")
    with config[section].unlocked() as options, options.ignore_type():
      options[field] = value
    return
  try:
    config.update_from_flattened_dict({stored_name(name): value})
  except TypeError:
    kind = type(config[name]).__name__
    wanted = "another type" if kind == "NoneType" else f"a {kind}"
    raise checks.UsageError(f"{name}={value!r} is invalid. Use {wanted}.") from None


@functools.cache
def flat_defaults() -> Mapping[str, Any]:
  """Each field's default, under its dotted name."""
  return flatten(default_config().to_dict())


def to_json(settings: Settings) -> dict[str, Any]:
  """The contents of config.json, with a fingerprint of any code of the user's."""
  values = dataclasses.asdict(settings)
  values["optimizer"] |= values["optimizer"].pop("declared")
  named = {"task": settings.task, "optimizer": settings.optimizer.name}
  own = {part: name for part, name in named.items() if source_code.is_reference(name)}
  if own:
    values[_CODE] = {part: source_code.fingerprint(name) for part, name in own.items()}
  return _strict(values)


def flatten(values: Mapping[str, Any] | Settings, prefix: str = "") -> dict[str, Any]:
  """Settings, or the contents of a config.json, under dotted names."""
  flat: dict[str, Any] = {}
  for name, value in (
    to_json(values) if isinstance(values, Settings) else values
  ).items():
    if isinstance(value, Mapping):
      flat |= flatten(value, f"{prefix}{name}.")
    else:
      flat[prefix + name] = value
  return flat


def _strict(value: Any) -> Any:
  if isinstance(value, Mapping):
    return {name: _strict(x) for name, x in value.items()}
  if isinstance(value, list | tuple):
    return [_strict(x) for x in value]
  return (
    json_number(value)
    if isinstance(value, float) and not math.isfinite(value)
    else value
  )
