"""All that a run settles before it loads any weights."""

import copy
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Bool, Int
from ml_collections import ConfigDict

from dpgeo import checks
from dpgeo.data import units
from dpgeo.data.buckets import Bucket, first_fit, ladder
from dpgeo.data.encoder import Encoder
from dpgeo.data.examples import Examples
from dpgeo.data.tasks import DataSettings
from dpgeo.data.templates import Template
from dpgeo.data.tokens import Corpus, Tokens
from dpgeo.evaluation.text_model import TextModel
from dpgeo.models import sharding
from dpgeo.models.decoder import Decoder
from dpgeo.models.lora import adapter_sizes
from dpgeo.privacy.plan import PrivacyPlan
from dpgeo.privacy.report import describe, privacy_report
from dpgeo.training import build, defaults, microbatching, precision
from dpgeo.training.config import lora_rank
from dpgeo.training.progress import say
from dpgeo.training.recipe import Recipe
from dpgeo.training.step import Base, RunState, footprint
from dpgeo.trees import Tree

_LEAST_SIGNAL = 50


@dataclasses.dataclass(frozen=True)
class Job:
  """A run's data, plan and optimizer.

  Attributes:
    config: the settings, with those that follow from N and ε filled in.
    label: says what the data is.
    outline: the model, without its weights.
    members: the numbers in `train` of each privacy unit's records.
    held_out_share: the share of the training file's units that was held out.
    mesh: the devices, unless there is one.
  """

  config: ConfigDict
  label: str
  plan: PrivacyPlan
  recipe: Recipe
  outline: TextModel
  template: Template
  train: Corpus
  members: Int[np.ndarray, "units *most"]
  held_out: Corpus | None
  held_out_share: float
  mesh: jax.sharding.Mesh | None

  @classmethod
  def prepare(
    cls,
    config: ConfigDict,
    data_dir: str | Path | None,
    split_secret: int,
    spare_units: int = 0,
  ) -> Self:
    """Reads and tokenises the records, and tells the user the plan.

    The last `spare_units` of the members are empty, for an audit to fill.
    """
    data, mesh = config.data, sharding.make_mesh(**config.mesh)
    splits = DataSettings.of(data).load(split_secret, data_dir)
    members = units.members(splits.train, data.max_records_per_person)
    members = np.pad(members, [(0, spare_units)] + [(0, 0)] * (members.ndim - 1))
    config = defaults.resolve(config, len(members))
    plan = build.plan(config, len(members))
    recipe = Recipe.of(config, plan)
    outline = TextModel.of(build.outline(config))
    train = outline.corpus(splits.train, data.max_length, data.loss, "training")
    _note_blanks(splits.train, Encoder(splits.train.template, outline.vocabulary))
    sample = splits.eval.spread(data.max_eval_records)
    job = cls(
      config=config,
      label=splits.label,
      plan=plan,
      recipe=recipe,
      outline=outline,
      template=splits.train.template,
      train=train,
      members=members,
      held_out=outline.corpus(sample, data.max_length, data.loss, "held-out")
      if sample
      else None,
      held_out_share=splits.held_out_share,
      mesh=mesh,
    )
    job._announce(len(splits.eval))
    model, automatic = outline.pretrained.model.config, config.model.dtype == "auto"
    return job.in_precision(precision.fastest(model)) if automatic else job

  def in_precision(self, dtype: str) -> Self:
    """With products in `dtype`."""
    config, outline = copy.deepcopy(self.config), self.outline
    config.model.dtype = dtype
    if dtype != np.dtype(outline.pretrained.model.dtype).name:
      outline = dataclasses.replace(outline, pretrained=build.outline(config))
    return dataclasses.replace(self, config=config, outline=outline)

  def with_rate_for(self, model: Decoder) -> Self:
    """With the default rate filled in, if it had to wait for the weights."""
    if self.config.optimizer.learning_rate is not None:
      return self
    config = copy.deepcopy(self.config)
    rate = defaults.prism_muon_rate(self.plan, *adapter_sizes(model))
    config.optimizer.learning_rate = rate
    say(f"Learning rate: {rate:g}.")
    return dataclasses.replace(self, config=config)

  @property
  def rate(self) -> float:
    """The peak learning rate. Until it is known, one that serves to trace a step."""
    return self.config.optimizer.learning_rate or 1.0

  @property
  def unit(self) -> str:
    """What the guarantee protects."""
    return "record" if self.members.ndim == 1 else "person"

  def buckets(self) -> tuple[Bucket, ...]:
    """Those of the ladder's buckets that some unit falls into."""
    settings = self.config.train
    share = 1.0 if lora_rank(self.config) else settings.target_share
    offered = ladder(self.train.max_length, share, settings.buckets)
    return tuple(offered[i] for i in np.unique(self.buckets_of_units(offered)))

  def buckets_of_units(self, buckets: Sequence[Bucket]) -> Int[np.ndarray, " units"]:
    """The index of each unit's bucket."""
    needs = (
      counts[self.members].reshape(len(self.members), -1).max(axis=1)
      for counts in (self.train.lengths, self.train.targets)
    )
    return first_fit(buckets, *needs)

  def microbatches(
    self, state: RunState, base: Base
  ) -> tuple[microbatching.Microbatch, ...]:
    """How each of the buckets is differentiated."""
    return tuple(self.microbatch(bucket, state, base) for bucket in self.buckets())

  def longest(self, state: RunState, base: Base) -> microbatching.Microbatch:
    """That of the longest bucket on offer. Unlike those in use, it may be shown."""
    return self.microbatch(Bucket(*[self.train.max_length] * 2), state, base)

  def microbatch(
    self, bucket: Bucket, state: RunState, base: Base
  ) -> microbatching.Microbatch:
    """How a bucket is differentiated, whether or not a unit falls into it."""
    model, settings = self.outline.pretrained.model.config, self.config.train
    remat = settings.remat
    if remat is None and self.config.mesh.fsdp > 1:
      remat = True  # Or the backward pass would keep every gathered weight.
    return microbatching.choose(
      bucket,
      footprint(model, state, base, self.mesh, people=self.unit == "person"),
      lot_size=-(-self.plan.lot_size // sharding.record_shards(self.mesh)),
      size=settings.microbatch_size,
      remat=remat,
    )

  def batch(
    self, lot: Int[np.ndarray, "rows *most"], mask: Bool[np.ndarray, " rows"]
  ) -> tuple[Tokens, Any]:
    """A lot's tokens and mask, on the devices. Each process reads only its own rows.

    People with equally many records share microbatches.
    """
    counts = np.count_nonzero(lot.reshape(len(lot), -1), axis=1)
    order = np.argsort(-counts, kind="stable")
    lot, mask = lot[order], mask[order]
    if self.mesh is None:
      return jax.device_put((self.train.take(lot), mask))
    rows = -len(lot) % sharding.record_shards(self.mesh)
    lot, mask = (
      np.pad(lot, [(0, rows)] + [(0, 0)] * (lot.ndim - 1)),
      np.pad(mask, (0, rows)),
    )
    where = jax.NamedSharding(self.mesh, jax.P(sharding.RECORD_AXES))
    own = where.addressable_devices_indices_map(mask.shape)
    parts = [
      jax.device_put((self.train.take(lot[index]), mask[index]), device)
      for device, index in own.items()
    ]
    return jax.tree.map(
      lambda *shards: jax.make_array_from_single_device_arrays(
        (len(lot), *shards[0].shape[1:]), where, list(shards)
      ),
      *parts,
    )

  def report(self, optimizer_state: Tree) -> dict[str, Any]:
    """The contents of privacy.json."""
    report = privacy_report(optimizer_state, privacy_unit=self.unit)
    if self.unit == "person":
      report["max_records_per_person"] = self.config.data.max_records_per_person
    report["held_out_share"] = self.held_out_share
    report["not_covered"].append("The names of the columns, in the prompt template.")
    if self.held_out_share:
      report["not_covered"].append(
        "The run's held-out NLL, which is not in this release. It is an exact "
        f"statistic of a random {100 * self.held_out_share:g}% of the file, drawn by "
        f"{self.unit}, which was neither trained on nor counted in num_examples."
      )
    return report

  def _announce(self, held_out: int) -> None:
    c, plan, t = self.config, self.plan, self.template
    plural = "records" if self.unit == "record" else "people"
    say(f"Training {c.model.name} with {c.optimizer.name} on {self.label}.")
    rank = lora_rank(c)
    say(f"It trains {f'adapters of rank {rank}' if rank else 'all the weights'}.")
    if self.mesh:
      sizes = " × ".join(f"{n} {axis}" for axis, n in self.mesh.shape.items())
      say(f"Mesh: {sizes}, in {jax.process_count()} process(es).")
    if c.data.train:
      say(f"Columns: {', '.join(t.columns)}.")
    if self.held_out_share:
      say(
        f"{held_out:,} records are held out, and their NLL is not covered by ε. "
        "data.eval_share=0 trains on all."
      )
    rate = f"{self.rate:.2g}" if c.optimizer.learning_rate else "to suit the weights"
    say(
      f"Plan: {plan.steps:,} Poisson lots of about {plan.lot_size:,} from "
      f"{plan.num_examples:,} {plural}, σ = {plan.noise_multiplier:.4g}, learning rate "
      f"{rate}. {describe(plan, unit=self.unit)}"
    )
    if not plan.noise_multiplier:
      return
    if plan.delta * plan.num_examples >= 1:
      say(
        f"Warning: δ = {plan.delta:g} is at least 1/N, which would allow whole records "
        f"to be published. Set privacy.delta well below {1 / plan.num_examples:.2g}."
      )
    if defaults.signal(plan) < _LEAST_SIGNAL:
      say(
        f"Warning: a lot of {plan.lot_size:,} is too small to learn much at this noise "
        "and length of run. Raise privacy.lot_size, train.steps or privacy.epsilon, or "
        f"use more {plural}."
      )


def _note_blanks(examples: Examples, encoder: Encoder) -> None:
  """An empty completion teaches the model to say nothing."""
  blank = [i for i, row in enumerate(examples.rows) if encoder.is_blank(row)]
  if blank:
    checks.notify(
      f"{len(blank):,} training records have an empty completion, the first at line or "
      f"row {examples.lines[blank[0]]}. They teach the model to write nothing."
    )
