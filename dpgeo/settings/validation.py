"""Checks the settings that nothing else would before the model is loaded."""

import datetime
import json
import math
import operator

from dpgeo import checks, files, source_code
from dpgeo.data.encoder import LOSSES
from dpgeo.evaluation.text_model import DTYPES
from dpgeo.models.lora import STARTS
from dpgeo.privacy.accounting import ACCOUNTANTS
from dpgeo.privacy.plan import check_epsilon
from dpgeo.privacy.rule import CLIPPINGS
from dpgeo.settings import bands, recipe
from dpgeo.settings.schema import Data, Settings

_LEAST = {
  "seed": 0,
  "data.max_records_per_person": 1,
  "mesh.fsdp": 1,
  "mesh.tensor": 1,
  "optimizer.warmup_steps": 0,
  "privacy.scale_down": 1,
  "test.batch_size": 1,
  "train.checkpoint_every": 0,
}
_LEAST_IF_SET = {
  "data.max_eval_records": 0,
  "data.max_length": 2,
  "lora.rank": 0,
  "mesh.data": 1,
  "privacy.lot_size": 1,
  "test.max_new_tokens": 1,
  "test.max_records": 1,
  "train.buckets": 1,
  "train.eval_every": 0,
  "train.microbatch_size": 1,
  "train.steps": 1,
}
_INTERVALS = {
  "lora.start_scale": (1e-3, math.inf, "[)"),
  "optimizer.average_decay": (0, 1, "[]"),
  "optimizer.disk_gamma": (0, math.inf, "()"),
  "optimizer.disk_kappa": (0, 1, "(]"),
  "optimizer.learning_rate": (0, math.inf, "()"),
  "train.target_share": (0, 1, "(]"),
}
_CHOICES = {
  "data.loss": LOSSES,
  "lora.start": STARTS,
  "model.dtype": DTYPES,
  "optimizer.schedule": tuple(recipe.SCHEDULES),
  "privacy.accountant": ACCOUNTANTS,
  "privacy.clipping": CLIPPINGS,
}


def validate(settings: Settings) -> Settings:
  """Returns `settings` if they can be run."""

  def value(name: str) -> object:
    return operator.attrgetter(name)(settings)

  for name, least in (_LEAST | _LEAST_IF_SET).items():
    if name in _LEAST or value(name) is not None:
      checks.integer(name, value(name), minimum=least)
  for name, (low, high, ends) in _INTERVALS.items():
    if value(name) is not None:
      checks.number(name, value(name), low, high, ends=ends)
  check_epsilon("privacy.epsilon", settings.privacy.epsilon)
  if isinstance(own := settings.privacy.bands, str) and own != bands.AUTO:
    raise checks.UsageError(f"privacy.bands={own!r} is invalid. Use a number, or auto.")
  if own not in (None, bands.AUTO):
    checks.integer("privacy.bands", own)
  for name, options in _CHOICES.items():
    checks.choice(name, value(name), options)
  cap = settings.data.max_records_per_person
  if not settings.data.person and cap != Data().max_records_per_person:
    raise checks.UsageError(
      f"data.max_records_per_user={cap}, but no column identifies people, so the "
      "guarantee would be for one record. Name that column in data.user."
    )
  if settings.model.revision and files.user_path(settings.model.name).is_dir():
    raise checks.UsageError(
      "model.revision is for a hub model, but model.name is a folder. Leave it unset."
    )
  _check_date(settings.data.date)
  _check_task(settings)
  _check_method(settings)
  recipe.check_options(settings.optimizer)
  return settings


def _check_date(date: str) -> None:
  try:
    datetime.date.fromisoformat(date or "2000-01-01")
  except ValueError:
    raise checks.UsageError(
      f"data.date={date!r} is invalid. Write YYYY-MM-DD."
    ) from None


def _check_task(settings: Settings) -> None:
  if source_code.is_reference(settings.task):
    source_code.load("task", settings.task)
  elif (settings.task and not settings.takes_labels) or settings.task_options:
    raise checks.UsageError(
      f"task={settings.task!r} names no function of your own. Write "
      "my_module:factory, or leave task and task_options unset. For a classifier, use "
      "--config=classify, and for synthetic text --config=synthesize. A benchmark goes "
      "in data.task."
    )
  else:
    _check_columns(settings)
  try:
    json.dumps([settings.task_options, options := settings.optimizer.options])
    hash(tuple(tuple(x) if isinstance(x, list) else x for x in options.values()))
  except TypeError as error:
    raise checks.UsageError(
      f"task_options or optimizer.options cannot be stored ({error}). Use numbers, "
      "texts and tuples."
    ) from None


def _check_columns(settings: Settings) -> None:
  """Refuses the fields of the other tasks on text, which would be ignored."""
  others = ["text", "label", "labels"]
  remedy = "is for --config=classify and --config=synthesize"
  if settings.takes_labels:
    others = ["prompt", "completion", "messages", "loss"]
    others += ["chat_template", "date", "markers"]
    own = "A classifier" if settings.classifies else "Synthesis"
    remedy = f"is for language models. {own} takes data.text and data.label"
  for name in others:
    if getattr(settings.data, name) != getattr(Data(), name):
      raise checks.UsageError(f"data.{name} is set, but it {remedy}.")


def _check_method(settings: Settings) -> None:
  name, method = settings.optimizer.name, settings.optimizer.method
  if settings.optimizer.learning_rate is None and not method.rate:
    if not method.rate_by_weights:
      raise checks.UsageError(
        f"{name} has no default rate. Set optimizer.learning_rate; plain SGD needs "
        "about 1."
      )
    if not settings.optimizer.declared["match_adam_rms"]:
      raise checks.UsageError(
        f"{name}'s default rate is for optimizer.match_adam_rms=true. Turn that on, "
        "or set optimizer.learning_rate."
      )
  if method.adapters and not settings.rank:
    raise checks.UsageError(f"lora.rank=0, but {name} trains adapters. Use a rank ≥ 1.")
  if method.full_rank and settings.lora.start == "zero":
    raise checks.UsageError(
      f"lora.start='zero' gives lora_b = 0, from which {name} cannot move. Use "
      "'spectral' or 'random'."
    )
