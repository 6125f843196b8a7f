"""Every setting of a run, with its type and default. docs/training.md explains them."""

import dataclasses
import typing
from collections.abc import Mapping
from typing import Any, Self

from dpgeo import checks, source_code
from dpgeo.geometry.newton_schulz import NewtonSchulz
from dpgeo.models import hub
from dpgeo.optimizers import METHODS
from dpgeo.optimizers.method import Method

NO_LABEL = "none"  # As `data.label`, for synthetic texts without labels.


@dataclasses.dataclass(frozen=True)
class Model:
  name: str = "openai-community/gpt2"
  revision: str = ""
  dtype: str = "auto"
  ignore_options: str = ""

  @property
  def source(self) -> str:
    """The name with its revision, as models are loaded."""
    return hub.pinned(self.name, self.revision)


@dataclasses.dataclass(frozen=True)
class Lora:
  rank: int | None = None  # 0 trains all weights. For None, see `Settings.rank`.
  alpha: float | None = None
  dropout: float = 0.0
  targets: str = ""
  start: str = "spectral"
  start_scale: float | None = 1.0


@dataclasses.dataclass(frozen=True)
class Data:
  task: str = "clinic"
  train: str = ""
  eval: str = ""
  eval_share: float = 0.0
  prompt: str = ""
  completion: str = ""
  messages: str = ""
  chat_template: str = ""
  date: str = ""
  markers: bool = False
  loss: str = "completion"
  text: str = ""
  label: str = ""
  labels: str = ""
  person: str = ""
  max_records_per_person: int = 8
  encoding: str = ""
  max_length: int | None = 100
  max_eval_records: int | None = None

  user = property(lambda self: self.person)
  max_records_per_user = property(lambda self: self.max_records_per_person)


@dataclasses.dataclass(frozen=True)
class Privacy:
  epsilon: float = 8.0
  delta: float | None = 1e-5
  lot_size: int | None = 1024
  clip_norm: float = 0.1
  clipping: str = "global"
  accountant: str = "pld"
  bands: int | str | None = 1  # Or "auto". Unset, the task decides.
  base_data: str = ""  # What the base model's own runs of dpgeo were trained on.
  scale_down: int = 1  # Above 1, the run is a cheap imitation, and is not private.

  batch_size = property(lambda self: self.lot_size)


@dataclasses.dataclass(frozen=True)
class Optimizer:
  """The settings that every optimizer has.

  Attributes:
    declared: the config's fields for the options of dpgeo's optimizers.
    options: further keyword arguments, for a user's own.
  """

  name: str = "dp_adam"
  learning_rate: float | None = 2e-3
  schedule: str = "constant"
  warmup_steps: int = 0
  average_decay: float | None = None
  disk: bool = False
  disk_kappa: float = 0.7
  disk_gamma: float = 0.5
  declared: Mapping[str, Any] = dataclasses.field(default_factory=dict)
  options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

  @property
  def is_own(self) -> bool:
    """Whether it is the user's, and not one of dpgeo's."""
    return source_code.is_reference(self.name)

  @property
  def method(self) -> Method:
    """Its declaration. A user's own has no default learning rate."""
    if self.is_own:
      return Method(source_code.load("optimizer.name", self.name), rate=None)
    checks.choice("optimizer.name", self.name, METHODS)
    return METHODS[self.name]


@dataclasses.dataclass(frozen=True)
class Train:
  steps: int | None = 100
  microbatch_size: int | None = None
  remat: bool | None = None
  buckets: int | None = 4
  target_share: float = 1.0
  eval_every: int | None = 0
  checkpoint_every: int = 50
  diagnostics: bool = False
  track_uncovered: bool = False


@dataclasses.dataclass(frozen=True)
class MeshSizes:
  data: int | None = None
  fsdp: int = 1
  tensor: int = 1


@dataclasses.dataclass(frozen=True)
class Scoring:
  max_records: int | None = None
  generate: bool = True
  max_new_tokens: int | None = None
  batch_size: int = 16


@dataclasses.dataclass(frozen=True)
class Settings:
  """A config's values, under the same names."""

  seed: int = 0  # Public: it initializes adapters. Noise and batches never use it.
  task: str = ""  # Language modeling, "classification", "synthesis", "module:factory".
  task_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
  model: Model = Model()
  lora: Lora = Lora()
  data: Data = Data()
  privacy: Privacy = Privacy()
  optimizer: Optimizer = dataclasses.field(default_factory=Optimizer)
  train: Train = Train()
  mesh: MeshSizes = MeshSizes()
  test: Scoring = Scoring()

  @property
  def rank(self) -> int:
    """The adapters' rank, or 0 if all weights are trained."""
    return rank_of(self.lora.rank, self.optimizer.name)

  @property
  def classifies(self) -> bool:
    """Whether the task is dpgeo's text classification."""
    return self.task == "classification"

  @property
  def synthesizes(self) -> bool:
    """Whether the task is to train a generator of synthetic text."""
    return self.task == "synthesis"

  @property
  def takes_labels(self) -> bool:
    """Whether its columns are those of `data.text` and `data.label`."""
    return self.classifies or self.synthesizes

  def replace(self, changes: Mapping[str, Any]) -> Self:
    """A copy with other values, which are given under names such as "train.steps"."""
    settings = self
    for name, value in changes.items():
      section, _, field = name.partition(".")
      if field:
        value = dataclasses.replace(getattr(settings, section), **{field: value})
      settings = dataclasses.replace(settings, **{section: value})
    return settings


def rank_of(rank: int | None, optimizer: str) -> int:
  """`lora.rank`, which by default follows from the optimizer."""
  for_adapters = optimizer in METHODS and METHODS[optimizer].adapters
  return 16 * for_adapters if rank is None else rank


def trained(rank: int) -> str:
  """Says what a language model's run trains."""
  return f"adapters of rank {rank}" if rank else "all weights"


# An option's field is None unless it is set, and the optimizer's own default applies.
# These have values instead, as they do in stored configs.
_PRESET: dict[str, Any] = {
  "subtract_noise": False,
  "newton_schulz": dataclasses.asdict(NewtonSchulz()),
  "match_adam_rms": True,
  "bias_correction": False,
  "probes": 1,
  "correct_for": "buffer",
  "floor": "constant",
  "floor_scale": 0.5,
  "rate_ratio": 16.0,
  "escaped_mass": False,
}


def declared_options() -> dict[str, tuple[Any, Any]]:
  """The annotation and the default of the field for each option of any optimizer."""
  return {
    name: (annotation, _PRESET.get(name))
    for method in METHODS.values()
    for name, annotation in method.options.items()
    if name in _PRESET or plain_type(annotation)
  }


def plain_type(annotation: Any) -> type | None:
  """The type that a flag gives to a value of this annotation, if any can."""
  kinds = typing.get_args(annotation) or (annotation,)
  return next((kind for kind in (float, int, bool, str) if kind in kinds), None)
