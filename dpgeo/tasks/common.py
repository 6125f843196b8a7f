"""What every task takes from the settings in the same way."""

from typing import Any

from dpgeo.processes import on_first
from dpgeo.settings.config import flatten
from dpgeo.settings.recipe import Recipe
from dpgeo.settings.schema import Settings
from dpgeo.training import replay
from dpgeo.training.checkpoints import Checkpoints
from dpgeo.training.fitting import check_optimizer
from dpgeo.training.folder import RunFolder
from dpgeo.training.run import Reporting
from dpgeo.training.step import RunState

# Files may move, so their contents are compared instead. The last of these changes only
# the report, so it may be corrected until the run ends.
_NOT_COMPARED = (
  "data.chat_template",
  "data.eval",
  "data.labels",
  "data.train",
  "model.name",
  "model.revision",
  "privacy.base_data",
)


def reporting(settings: Settings) -> Reporting:
  """What the run reports, and how often."""
  train = settings.train
  return Reporting(
    eval_every=train.eval_every,
    checkpoint_every=train.checkpoint_every,
    diagnostics=train.diagnostics,
    track_uncovered=train.track_uncovered,
    track_metrics=not (settings.data.train or settings.data.eval),
  )


def compared(settings: Settings) -> dict[str, Any]:
  """The settings that a checkpoint stores, to be compared when the run resumes."""
  return {n: x for n, x in flatten(settings).items() if n not in _NOT_COMPARED}


def as_begun(settings: Settings, folder: RunFolder) -> Settings:
  """With the bands that were chosen where the run began, whatever the memory here."""
  if isinstance(settings.privacy.bands, int):
    return settings
  if not (notes := on_first(Checkpoints(folder.checkpoints).any_notes)):
    return settings
  return settings.replace({"privacy.bands": notes["settings"].get("privacy.bands", 1)})


def checked(state: RunState, settings: Settings, recipe: Recipe) -> RunState:
  """The first state. A user's optimizer is checked, and any key of its own replaced."""
  if not settings.optimizer.is_own:
    return state
  check_optimizer(recipe(1.0), state, recipe.plan)
  return replay.with_fresh_start(state)
