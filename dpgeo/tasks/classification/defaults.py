"""A classifier's unset settings. docs/classify.md has the evidence for them."""

import math
from typing import Any

from dpgeo.models.lora import adapter_sizes
from dpgeo.optimizers.method import rate_by_steps
from dpgeo.privacy.plan import PrivacyPlan, signal
from dpgeo.settings import bands, defaults
from dpgeo.settings.schema import Settings
from dpgeo.tasks.classification.texts import FEW_BUCKETS, MANY_BUCKETS

MAX_LENGTH = 256
# Large batches learn most at a given ε, but a run needs its steps too.
_STEPS, _BATCH, _LARGEST_BATCH, _EPOCHS = 60, 1000, 4096, 3
_MOST_STEPS = 1000
_MOMENTUM = 0.6
# A label teaches the body less than a text does, so it gets this share of a language
# model's rate, and less where `signal` is weaker.
_SHARE, _STRONG_SIGNAL = 0.3, 9000
_HEAD_PACE = 2.5  # The head's rate × the features' norm × √steps.
_SCARCE_LABEL = 500  # Records, on average. With many more, bands have gained nothing.


def resolve(settings: Settings, num_examples: int) -> Settings:
  """`settings` with what is unset filled in, but for the learning rates."""
  n, given = num_examples, settings
  usual = max(min(_BATCH, n // 2), _EPOCHS * n // _STEPS, 1)
  batch = given.privacy.lot_size or min(usual, _LARGEST_BATCH)
  steps = given.train.steps or min(max(_STEPS, _EPOCHS * n // batch), _MOST_STEPS)
  settings = given.replace({"privacy.lot_size": batch, "train.steps": steps})
  settings = _unless_set(settings, b1=_MOMENTUM, momentum=_MOMENTUM, adam_b1=_MOMENTUM)
  drawn = batch / given.privacy.scale_down
  pays = defaults.more_buckets_pay(drawn, steps, large_batch=1000, long_run=30_000)
  return defaults.resolve(settings, n).replace(
    {
      "train.buckets": given.train.buckets or (MANY_BUCKETS if pays else FEW_BUCKETS),
      "optimizer.learning_rate": given.optimizer.learning_rate,
    }
  )


def with_bands(settings: Settings, num_examples: int, stated_labels: int) -> Settings:
  """With bands, unless they are set, if the labels have few records each.

  Selected labels do not count, since the plan must not depend on the records. The noise
  is not fitted to DiSK's filter, and a user's optimizer may not let it cancel.
  """
  own, scarce = settings.optimizer, num_examples <= _SCARCE_LABEL * stated_labels
  usual = bands.AUTO if scarce and not (own.is_own or own.disk) else 1
  return settings.replace({"privacy.bands": settings.privacy.bands or usual})


def with_rates(settings: Settings, plan: PrivacyPlan) -> Settings:
  """With the learning rates, but for one that needs the weights."""
  head = defaults.for_bands(_head_rate(settings, plan), plan, settings, adam=True)
  settings = _unless_set(settings, adam_learning_rate=head)
  if settings.optimizer.learning_rate or not (rule := settings.optimizer.method.rate):
    return settings
  rate = _lowered(rule(plan.steps, bool(settings.rank)), plan)
  rate = defaults.for_bands(rate, plan, settings)
  return settings.replace({"optimizer.learning_rate": rate})


def rate_by_weights(settings: Settings, plan: PrivacyPlan, body: Any) -> float:
  """The rate that had to wait for the weights."""
  rule: Any = settings.optimizer.method.rate_by_weights
  rate = _lowered(rule(plan, *adapter_sizes(body)) / 2, plan)
  return defaults.for_bands(rate, plan, settings)


def feature_norm(settings: Settings, plan: PrivacyPlan) -> float:
  """Under which the head, at its default rate, learns as fast in any run."""
  return _HEAD_PACE / (_head_rate(settings, plan) * math.sqrt(plan.steps))


def _head_rate(settings: Settings, plan: PrivacyPlan) -> float:
  return _lowered(rate_by_steps(plan.steps, bool(settings.rank)), plan)


def _lowered(rate: float, plan: PrivacyPlan) -> float:
  share = _SHARE * min(1, signal(plan) / _STRONG_SIGNAL) ** 0.5
  return float(f"{share * rate:.2g}")  # The same on a machine that rounds otherwise.


def _unless_set(settings: Settings, **options: float) -> Settings:
  """With those of `options` that one of dpgeo's optimizers has, and that are unset."""
  own = settings.optimizer
  having = () if own.is_own else own.method.options
  unset = {n: x for n, x in options.items() if n in having and own.declared[n] is None}
  return settings.replace({"optimizer.declared": {**own.declared, **unset}})
