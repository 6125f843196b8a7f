"""The optimizer that a config names."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, Self

import optax
from ml_collections import ConfigDict

from dpgeo import baselines, checks, optimizers
from dpgeo.geometry.newton_schulz import NewtonSchulz
from dpgeo.privacy.plan import PrivacyPlan
from dpgeo.privacy.rule import PerMatrix
from dpgeo.transforms import chains
from dpgeo.transforms.averaging import average_weights
from dpgeo.transforms.chains import Optimizer
from dpgeo.transforms.disk import disk_filter
from dpgeo.transforms.muon import hidden_matrices

OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
  "dp_sgd": optimizers.dp_sgd,
  "dp_adam": optimizers.dp_adam,
  "dp_muon": optimizers.dp_muon,
  "dp_muon_bc": optimizers.dp_muon_bc,
  "prism": optimizers.prism,
  "prism_muon": optimizers.prism_muon,
  "dp_adamw": baselines.dp_adamw,
  "dp_lamb": baselines.dp_lamb,
  "dp_ffa": baselines.dp_ffa,
  "dp_lora_plus": baselines.dp_lora_plus,
  "dp_lora_rite": baselines.dp_lora_rite,
}
ON_THE_MANIFOLD = ("prism", "prism_muon")
FOR_ADAPTERS = (*ON_THE_MANIFOLD, "dp_ffa", "dp_lora_plus", "dp_lora_rite")
# Each takes a number of steps, and starts from one.
SCHEDULES: dict[str, Callable[[int], optax.Schedule]] = {
  "constant": lambda _: optax.constant_schedule(1.0),
  "linear": lambda steps: optax.linear_schedule(1.0, 0, steps),
  "cosine": lambda steps: optax.cosine_decay_schedule(1.0, steps),
}


@dataclasses.dataclass(frozen=True)
class Recipe:
  """An optimizer, but for its peak rate. Equal recipes share one compiled step.

  Attributes:
    options: the optimizer's other arguments, those of the mechanism among them.
    disk: DiSK's κ and γ, if it is on.
  """

  name: str
  plan: PrivacyPlan
  options: tuple[tuple[str, Any], ...]
  schedule: str
  warmup_steps: int
  disk: tuple[float, float] | None = None
  average_decay: float | None = None

  @classmethod
  def of(cls, config: ConfigDict, plan: PrivacyPlan) -> Self:
    """The named optimizer, with those of the settings that it takes."""
    settings = config.optimizer
    taken = inspect.signature(OPTIMIZERS[settings.name]).parameters
    options = {k: v for k, v in settings.items() if v is not None and k in taken}
    for name in {"learning_rate", "adam_learning_rate"} & options.keys():
      checks.number(f"optimizer.{name}", options[name], 0)
    options.pop("learning_rate", None)
    if "newton_schulz" in options:
      options["newton_schulz"] = NewtonSchulz(**options["newton_schulz"])
    options["clip_norm"] = config.privacy.clip_norm
    options["clipping"] = config.privacy.clipping
    if options["clipping"] == "per_matrix":  # The same blocks under every optimizer.
      options["clipping"] = PerMatrix(hidden_matrices)
    if settings.disk and options.get("subtract_noise"):
      raise checks.UsageError(
        "optimizer.subtract_noise would take away more noise than optimizer.disk "
        "leaves. Turn one of them off."
      )
    recipe = cls(
      settings.name,
      plan,
      tuple(options.items()),
      settings.schedule,
      settings.warmup_steps,
      (settings.disk_kappa, settings.disk_gamma) if settings.disk else None,
      settings.average_decay,
    )
    recipe(1.0)  # Refuses wrong settings before any weights are loaded.
    return recipe

  def __call__(self, rate: Any) -> Optimizer:
    """The optimizer whose schedule peaks at `rate`, which may be traced."""
    options = dict(self.options)
    if "adam_learning_rate" in options:
      options["adam_learning_rate"] = self._peaking(options["adam_learning_rate"])
    tx: Any = OPTIMIZERS[self.name](self._peaking(rate), self.plan, **options)
    if self.disk:
      mechanism, *rest = tx.links
      tx = chains.chain(mechanism, disk_filter(*self.disk), *rest)
    if self.average_decay is not None:
      tx = chains.chain(*tx.links, average_weights(self.average_decay))
    return tx

  def _peaking(self, rate: Any) -> optax.Schedule:
    warmup, steps = self.warmup_steps, self.plan.steps
    if warmup >= steps:
      raise checks.UsageError(
        f"optimizer.warmup_steps={warmup} is the whole run. Use fewer than {steps}."
      )
    fall = SCHEDULES[self.schedule](steps - warmup)
    rise = optax.linear_schedule(1 / (warmup + 1), 1.0, warmup)
    shape = optax.join_schedules([rise, fall], [warmup])
    return lambda step: rate * shape(step)
