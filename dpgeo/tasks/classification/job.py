"""All that a classifier's run settles before it loads any weights."""

import dataclasses
import functools
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Int

from dpgeo import checks
from dpgeo.data import units
from dpgeo.data.buckets import Bucket, first_fit
from dpgeo.data.examples import Examples
from dpgeo.models import classifier_files, sharding
from dpgeo.models.classifier_files import Stored
from dpgeo.models.pretrained import Pretrained
from dpgeo.privacy.ancestry import Ancestor
from dpgeo.privacy.plan import PrivacyPlan
from dpgeo.privacy.selection import Selection
from dpgeo.settings.defaults import make_plan
from dpgeo.settings.recipe import Recipe
from dpgeo.settings.schema import Settings
from dpgeo.tasks.classification import defaults, head
from dpgeo.tasks.classification.step import Labelled
from dpgeo.tasks.classification.texts import Columns, Source, Texts, ladder
from dpgeo.tasks.text import labels, microbatching, selecting, split, weights
from dpgeo.tasks.text.microbatching import Footprint, Microbatch
from dpgeo.training.batches import Units
from dpgeo.training.guarantee import Guarantee
from dpgeo.training.identity import digest
from dpgeo.training.step import RunState

_SHORTEST = 8  # Room for the special tokens of a pair, and some of each text.


class Records(NamedTuple):
  """Texts and their labels' numbers, both counted from 1."""

  texts: Texts
  labels: Int[np.ndarray, " records+1"]

  def take(self, numbers: Int[np.ndarray, "*records"]) -> Labelled:
    """These records."""
    return Labelled(self.texts.take(numbers), self.labels[numbers])

  def arrays(self) -> list[np.ndarray]:
    """All that they consist of."""
    corpus = self.texts.corpus
    return [corpus.tokens.ids, corpus.ends, self.texts.second, self.labels]


@dataclasses.dataclass(frozen=True)
class Job:
  """A run's data, labels, plan and optimizer.

  Attributes:
    settings: with those that follow from N and ε filled in.
    source: says what the data is.
    outline: the model, without its weights.
    selection: how the labels were selected, unless the user stated them.
    members: the numbers in `train` of each unit's records. The plan's other units are
      held out. They, and records whose label was not selected, add nothing.
    earlier: the selection, as the accountant sees it.
    alone: the guarantee, without any ancestor.
  """

  settings: Settings
  source: str
  plan: PrivacyPlan
  recipe: Recipe
  outline: Pretrained
  columns: Columns
  labels: tuple[str, ...]
  selection: Selection | None
  train: Records
  members: Int[np.ndarray, "units *most"]
  held_out: Records
  held_out_digest: str
  earlier: tuple[Ancestor, ...]
  alone: Guarantee
  mesh: jax.sharding.Mesh | None

  @classmethod
  def prepare(cls, settings: Settings, secret: int) -> Self:
    """Reads the records, and makes the plan. `secret` draws the split and labels."""
    data, source = settings.data, Source.named(settings.data)
    names = labels.stated(data.labels, data.encoding) if data.labels else ()
    splits = source.load(secret, None)
    whole = splits.unsplit()  # So that no message depends on the split.
    if names:
      labels.numbered(whole, names, complete=True)
    else:
      labels.check_spelling(whole)
    members = units.members(splits.train, data.max_records_per_person)
    count = units.planned(splits)
    settings = defaults.with_bands(defaults.resolve(settings, count), count, len(names))
    selection = None if names else selecting.within(settings)
    outline = classifier_files.outline(
      settings.model.source, **weights.loading(settings)
    )
    size = functools.partial(weights.trained_bytes, settings, outline.model)
    settings, plan = make_plan(settings, count, size, [selection] if selection else [])
    settings = defaults.with_rates(settings, plan)
    if selection:
      names = selecting.select(selection, labels.of(splits.train), members, secret)
    longest = _max_length(data.max_length, outline)

    def encoded(examples: Examples) -> Records:
      numbers = labels.numbered(examples, names, complete=not selection)
      texts = Texts.of([row[:-1] for row in examples.rows], outline, longest)
      return Records(texts, np.insert(numbers, 0, labels.NONE))

    train = encoded(splits.train)
    labels.numbered(splits.eval, names, complete=not selection)  # Not just the sample.
    _note_blanks(splits.train)
    unit = "person" if data.person else "record"
    alone = split.guarantee(data, plan, unit, splits.held_out_share)
    limits = alone.limits + (() if selection else (selecting.STATED,))
    return cls(
      settings=settings,
      source=splits.label,
      plan=plan,
      recipe=Recipe.of(settings, plan),
      outline=outline,
      columns=Columns.named(data.text, data.label),
      labels=names,
      selection=selection,
      train=train,
      members=_only(members, train.labels[members] >= 0),
      held_out=encoded(splits.eval.spread(data.max_eval_records)),
      held_out_digest=units.digest(splits.eval),
      earlier=(selection.before(alone.own, secret),) if selection else (),
      alone=dataclasses.replace(alone, limits=limits),
      mesh=sharding.make_mesh(**vars(settings.mesh)),
    )

  def guarantee(self, base: Path) -> Guarantee:
    """With the ancestors of the model in the folder `base`, and then the selection."""
    declared = self.settings.privacy.base_data
    return self.alone.descending_from(base, declared, *self.earlier)

  @property
  def units(self) -> Units:
    """The source of its batches."""
    return Units(self.members, self.train.take, self.mesh, sharding.RECORD_AXES)

  def first_head(self, base: Stored) -> tuple[head.Start, np.ndarray]:
    """The frozen part of the head, and the first value of its trained kernel."""
    norm = defaults.feature_norm(self.settings, self.plan)
    return head.start(base, self.labels, len(self.columns.texts) > 1, norm)

  def fingerprints(self) -> dict[str, str]:
    """Of the labels and the tokens, in their order."""
    return {
      "the set of labels": digest([np.frombuffer(repr(self.labels).encode(), "u1")]),
      "the training data": digest([*self.train.arrays(), self.members]),
      "the held-out data": digest(self.held_out.arrays()),
    }

  def buckets(self) -> dict[Bucket, Int[np.ndarray, "units *most"]]:
    """The units in each bucket that has any."""
    corpus = self.train.texts.corpus
    offered = ladder(corpus.max_length, self.settings.train.buckets)
    lengths = corpus.lengths[self.members].reshape(len(self.members), -1).max(axis=1)
    own = first_fit(offered, lengths, 0)
    return {offered[i]: self.members[own == i] for i in np.unique(own)}

  def microbatch(self, bucket: Bucket, state: RunState, frozen: Any) -> Microbatch:
    """How a bucket is differentiated."""
    settings, config = self.settings, self.outline.model.config
    kind = {"adapters": bool(settings.rank), "people": self.members.ndim > 1}
    needs = Footprint.at(config, state, frozen, self.mesh, **kind)
    return microbatching.as_set(bucket, needs, settings, self.plan.lot_size, self.mesh)


def _only(members: np.ndarray, kept: np.ndarray) -> np.ndarray:
  """With a user's kept records first."""
  rows = (members * kept).reshape(len(members), -1)
  order = np.argsort(rows == 0, axis=1, kind="stable")
  return np.take_along_axis(rows, order, axis=1).reshape(members.shape)


def _max_length(setting: int | None, model: Pretrained) -> int:
  limit = model.model.config.max_length
  if not _SHORTEST <= (length := setting or min(defaults.MAX_LENGTH, limit)) <= limit:
    raise checks.UsageError(
      f"data.max_length={length} does not suit the model. Use {_SHORTEST} to {limit}."
    )
  return length


def _note_blanks(examples: Examples) -> None:
  if blank := [i for i, row in enumerate(examples.rows) if not any(row[:-1])]:
    checks.notify(
      f"{len(blank):,} training records have no text, the first at line or row "
      f"{examples.lines[blank[0]]}. They teach only how common their labels are."
    )
