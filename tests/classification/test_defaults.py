"""A classifier's defaults, as its optimizer applies them."""

import jax
import numpy as np
import pytest

from dpgeo.configs import classify
from dpgeo.optimizers import METHODS
from dpgeo.settings.config import read
from dpgeo.settings.recipe import Recipe
from dpgeo.tasks.classification import defaults
from tests.helpers import make_plan, normal


def head_s_momentum(changes):
  """From the second step of two weights, of which one's gradient changes its sign."""
  settings = defaults.resolve(read(classify.get_config()).replace(changes), 2000)
  tx = Recipe.of(settings, make_plan())(0.1)
  params = {
    "body": {"lora_a": normal(0, 6, 2), "lora_b": normal(1, 2, 5)},
    "head": {"bias": np.zeros(2, np.float32)},
  }
  grads = jax.tree.map(lambda x: np.zeros_like(x)[None], params)
  state, update = tx.init(params), jax.jit(tx.update)
  for sign in (1, -1):
    head = {"bias": np.float32([[0.1, 0.1 * sign]])}
    updates, state = update(grads | {"head": head}, state, params)
  steady, turned = updates["head"]["bias"]
  return (steady + turned) / (steady - turned)


@pytest.mark.parametrize("name", METHODS)
def test_the_head_has_the_same_momentum_under_every_optimizer(name):
  assert head_s_momentum({"optimizer.name": name}) == pytest.approx(0.6, abs=1e-4)


def test_the_head_s_momentum_beside_muon_can_be_set():
  declared = read(classify.get_config()).optimizer.declared | {"adam_b1": 0.0}
  changes = {"optimizer.name": "dp_muon", "optimizer.declared": declared}
  assert head_s_momentum(changes) == pytest.approx(0.0, abs=1e-4)


@pytest.mark.parametrize(
  ("records", "labels", "changes", "expected"),
  [
    (10_003, 77, {}, "auto"),
    (10_003, 0, {}, 1),
    (10_003, 2, {}, 1),
    (10_003, 77, {"optimizer.name": "mine.py:optimizer"}, 1),
    (10_003, 77, {"optimizer.disk": True}, 1),
    (10_003, 77, {"privacy.bands": 1}, 1),
    (10_003, 0, {"privacy.bands": "auto"}, "auto"),
    (10_003, 2, {"privacy.bands": 4}, 4),
  ],
)
def test_only_stated_labels_with_few_records_get_bands_unasked(
  records, labels, changes, expected
):
  settings = read(classify.get_config()).replace(changes)
  assert defaults.with_bands(settings, records, labels).privacy.bands == expected
