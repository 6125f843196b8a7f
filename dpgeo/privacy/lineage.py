"""Reads which runs of dpgeo went into the weights in a model's folder."""

from pathlib import Path
from typing import Any

from dpgeo import checks, files
from dpgeo.privacy import ancestry, composition, report
from dpgeo.privacy.ancestry import Ancestor

# Beside weights that dpgeo saved: what config.json and privacy.json have no place for.
NOTES_FILE = "dpgeo.json"


def runs_in(folder: Path, seen: frozenset[Path] = frozenset()) -> list[Ancestor]:
  """Oldest first, so a release's own run is the last. Other models have none."""
  if not (folder / report.FILE).exists():
    return _noted(folder)
  own, earlier = read_report(folder / report.FILE, weights_id(folder), seen)
  return [*earlier, own]


def read_report(
  path: Path, weights: str = "", seen: frozenset[Path] = frozenset()
) -> tuple[Ancestor, list[Ancestor]]:
  """A report's own run and its ancestors, once its claims follow from its fields."""
  stored = files.read_versioned(path, report.FORMAT_VERSION)
  try:
    plan = composition.recheck(stored)
  except checks.UsageError as error:
    raise checks.UsageError(f"{path} fails its check. {error}") from None
  split = stored.get("held_out_share") and stored.get("split", ancestry.FIXED_COUNT)
  own = Ancestor(
    plan,
    stored["privacy_unit"],
    split == ancestry.FIXED_COUNT,
    weights,
    column=str(stored.get("person_column", "")),
  )
  if "ancestors" in stored:
    return own, ancestry.listed(stored)
  # It is of format 1, or from `privacy_report`, which cannot see the base model.
  from_the_trainer = "held_out_share" in stored
  found = _through_the_base(path, seen) if from_the_trainer else []
  return own, ancestry.distinct(_noted(path.parent) + found)


def _through_the_base(path: Path, seen: frozenset[Path]) -> list[Ancestor]:
  """The runs in the model that the adapter, or the run's config, names as its base."""
  folder = path.parent
  run = folder.parent if folder.name == "release" else folder
  name = _optional(folder / "adapter_config.json").get("base_model_name_or_path")
  if not name and (run / report.PLANNED_FILE).exists():
    name = _optional(run / "config.json").get("model", {}).get("name")
  base, seen = files.user_path(name or ""), seen | {folder.resolve()}
  if name and base.is_dir() and base.resolve() not in seen:
    return runs_in(base, seen)
  checks.notify(
    f"{path} is of format 1, which lists no ancestors, and its base model is not a "
    "folder here. If that was itself a release, the stated ε leaves out its runs."
  )
  return []


def _noted(folder: Path) -> list[Ancestor]:
  try:
    return ancestry.listed(_optional(folder / NOTES_FILE))
  except checks.UsageError as error:
    raise checks.UsageError(f"{folder / NOTES_FILE}: {error}") from None


def weights_id(folder: Path) -> str:
  """A digest of a release's weights, which `merge` keeps; or empty, without them."""
  notes = _optional(folder / NOTES_FILE)
  if named := notes.get("merged_from") or notes.get("weights"):
    return str(named)
  paths = sorted(folder.glob("*.safetensors"))
  return files.joint_sha256(paths) if paths else ""


def name_weights(folder: Path, digest: str) -> None:
  """Sets the `weights_id` of a release whose files dpgeo did not write."""
  notes = {"format_version": 1} | _optional(folder / NOTES_FILE) | {"weights": digest}
  files.write_json(folder / NOTES_FILE, notes)


def _optional(path: Path) -> dict[str, Any]:
  return files.read_json(path) if path.exists() else {}
