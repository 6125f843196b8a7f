"""A language model's run, from its settings to the loop."""

import dataclasses
import datetime
import math
from pathlib import Path
from typing import Any, Protocol

from dpgeo import source_code
from dpgeo.data.buckets import Bucket
from dpgeo.evaluation.nll import held_out_nll
from dpgeo.evaluation.text_model import TextModel
from dpgeo.models.pretrained import Pretrained
from dpgeo.models.sharding import record_shards
from dpgeo.privacy.ledger import spent
from dpgeo.processes import on_first
from dpgeo.settings.changes import changed_settings
from dpgeo.settings.config import to_json
from dpgeo.settings.schema import Settings, trained
from dpgeo.tasks import common
from dpgeo.tasks.language import build, fingerprints
from dpgeo.tasks.language.announcement import announce
from dpgeo.tasks.language.end_token import check_can_stop
from dpgeo.tasks.language.job import Job
from dpgeo.tasks.language.release import write_release
from dpgeo.tasks.language.step import Bucketed, initial_state
from dpgeo.tasks.language.task import LanguageModeling
from dpgeo.tasks.text import precision, weights
from dpgeo.tasks.text.microbatching import LESS_MEMORY
from dpgeo.tasks.text.split import Split
from dpgeo.tasks.text.weights import Base
from dpgeo.training import replay
from dpgeo.training.checkpoints import Checkpoints
from dpgeo.training.folder import RunFolder
from dpgeo.training.identity import Identity, check_shared
from dpgeo.training.loop import BoundTask, Diverged, Loop
from dpgeo.training.progress import say
from dpgeo.training.run import Reporting, Run
from dpgeo.training.step import RunState
from dpgeo.transforms import matrices
from dpgeo.trees import Tree

# Times the NLL of a uniform guess, or the first NLL if that is higher.
_HOPELESS = 3


def train(
  task: LanguageModeling,
  given: Settings,
  folder: RunFolder,
  reporting: Reporting,
  data_dir: str | Path | None,
) -> dict[str, Any]:
  """Reads the records, and trains on them."""
  split = Split(*on_first(lambda: Split.to_train(folder)))
  settings = as_begun(given, folder)
  job = Job.prepare(settings, data_dir, split.secret, fixed_count=split.fixed_count)
  announce(job)
  return carry_out(task, job, given, folder, split, reporting)


def as_begun(given: Settings, folder: RunFolder) -> Settings:
  """With what was chosen where and when the run began."""
  settings = common.as_begun(given, folder)
  notes = on_first(Checkpoints(folder.checkpoints).any_notes)
  if given.train.buckets is None and notes:  # A resumed run keeps its rounding.
    buckets = notes["settings"].get("train.buckets")
    settings = settings.replace({"train.buckets": buckets})
  if not given.data.date:  # A chat template may print it, and a run may outlast it.
    today = on_first(lambda: datetime.date.today().isoformat())
    begun = notes["settings"].get("data.date", "") if notes else today
    settings = settings.replace({"data.date": begun})
  return settings


class Additions(Protocol):
  """What a task that builds on this one adds to its run."""

  def fingerprints(self) -> dict[str, str]:
    """Of what else must stay the same when the run resumes."""

  def add_to(self, release: Path) -> None:
    """Writes its own files."""


def carry_out(
  task: LanguageModeling,
  job: Job,
  given: Settings,
  folder: RunFolder,
  split: Split,
  reporting: Reporting,
  additions: Additions | None = None,
) -> dict[str, Any]:
  """`train`, from the point at which the records are read. `given` is the user's."""
  if given.model.dtype == "auto":  # Other hosts, and later ones, follow the first.
    job = job.in_precision(on_first(lambda: precision.so_far(folder, job.dtype)))
  data, dtype = fingerprints.of_data(job.train, job.members, job.held_out), job.dtype
  data |= additions.fingerprints() if additions else {}
  # Before the model is loaded, since these shape what the processes send each other.
  architecture = repr(job.outline.pretrained.model.config)
  check_shared(
    {"the settings": common.compared(job.settings), **data}
    | {"the model": architecture, "the plan": repr(job.plan)}
  )
  pretrained = build.model(job.settings, job.mesh)
  # Only now are a hub model's weights here, by which its own run is known.
  job = job.with_rate_for(pretrained.model).descending_from(pretrained.folder)
  if job.settings.rank and not on_first(Checkpoints(folder.checkpoints).any_notes):
    check_can_stop(pretrained.model, job.outline.vocabulary, job.template)
  state, base = initial_state(pretrained.model, job.recipe(job.rate))
  state = common.checked(state, job.settings, job.recipe)
  model = {
    "the model": weights.fingerprint(pretrained.folder),
    "the model's privacy.json": job.guarantee.fingerprint(),
  }
  microbatches, longest = job.microbatches(state, base), job.longest(state, base)
  check_shared(
    model | {"the microbatches": repr(microbatches), "the learning rate": job.rate}
  )
  if hidden := matrices.describe(state.optimizer, state.params):
    say(hidden)
  say(f"Microbatches of the longest records: {longest}, in {dtype}.")

  compared = common.compared(job.settings) | {"model.dtype": given.model.dtype}
  arithmetic = replay.arithmetic(microbatches, job.mesh)
  if source_code.is_reference(given.task) or given.optimizer.is_own:
    arithmetic = None  # A user's code may read what no fingerprint has seen.
  identity = Identity(compared, data | model, arithmetic, dtype, changed_settings)
  loaded = _Loaded(job, pretrained, base, additions)
  bound = BoundTask(
    units=job.units,
    gradients=Bucketed(microbatches, job.mesh, task.loss),
    frozen=base,
    guarantee=job.guarantee,
    evaluate=loaded.evaluate,
    export=loaded.export,
    summary={
      "model": job.settings.model.name,
      "model_commit": pretrained.origin[1],
      "data": job.label,
      "trained": trained(job.settings.rank),
      "optimizer": job.settings.optimizer.name,
      "learning_rate": job.rate,
    },
    less_memory=f"Its microbatches were of up to {longest}. {LESS_MEMORY}",
    on_start=lambda folder: split.write(folder, job.held_out_digest),
  )
  run = Run(folder, identity, to_json(given), reporting)
  return Loop(bound, job.recipe, job.rate, run).carry_out(state)[1]


@dataclasses.dataclass(frozen=True)
class _Loaded:
  """A job with its weights."""

  job: Job
  pretrained: Pretrained
  base: Base
  additions: Additions | None

  def evaluate(
    self, state: RunState, history: list[dict[str, Any]]
  ) -> dict[str, float]:
    """The held-out NLL, if there are such records, unless it shows divergence."""
    if (held_out := self.job.held_out) is None:
      return {}
    model = self.base.merge(*state.trained())
    # The size shows in the NLL's rounding, so the training records must not set it.
    longest = Bucket(held_out.max_length, held_out.max_length)
    size = self.job.microbatch(longest, state, self.base).size
    nll = held_out_nll(model, held_out, size * record_shards(self.job.mesh))
    step = spent(state.optimizer).steps
    if not math.isfinite(nll):
      raise Diverged.by(step, "the held-out NLL was no longer finite")
    first = history[0]["eval_nll"] if history else nll
    if nll > _HOPELESS * max(first, math.log(model.config.vocab_size)):
      raise Diverged.by(step, f"the held-out NLL was {nll:.3g}")
    return {"nll": nll}

  def export(self, trained: Tree, report: dict[str, Any], folder: Path) -> None:
    """Writes the model or its adapters, in Hugging Face's format."""
    whole = dataclasses.replace(self.pretrained, model=self.base.merge(*trained))
    model = TextModel(whole, self.job.outline.vocabulary, self.job.template)
    write_release(model, report, folder)
    if self.additions:
      self.additions.add_to(folder)
