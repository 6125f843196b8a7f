import jax
import numpy as np
import pytest

import dpgeo
from tests.helpers import (
  KEY,
  assert_close,
  first_update,
  gradients_like,
  make_plan,
  mixed_params,
  normal,
)

SIZES = np.float32([0, 1e-4, 0.01, 1, 1e6])[:, None, None]


def normalised(g, bound, gamma):
  norms = np.linalg.norm(np.float64(g), axis=(1, 2), keepdims=True)
  return np.sum(bound * g / (norms + gamma), axis=0)


def test_every_example_is_scaled_to_just_under_the_bound():
  g, mask = SIZES * normal(0, 5, 3, 4), np.arange(6) < 5
  padded = np.concatenate([g, np.ones_like(g[:1])])
  tx = dpgeo.clip_and_sum(0.7, clipping="automatic")
  assert_close(
    first_update(tx, g[0], padded, mask=mask).total, normalised(g, 0.7, 0.01)
  )


def test_blocks_share_the_bound_and_gamma():
  grads = {"a": SIZES * normal(0, 5, 3, 4), "b": SIZES[::-1] * normal(1, 5, 2, 2)}
  shares = {"a": 0.6, "b": 0.8}
  tx = dpgeo.clip_and_sum(2, clipping=dpgeo.PerMatrix(weights=shares, automatic=True))
  found = first_update(tx, {k: g[0] for k, g in grads.items()}, grads).total
  assert_close(
    found, {k: normalised(grads[k], 2 * w, 0.01 * w) for k, w in shares.items()}
  )


@pytest.mark.parametrize("name", ["dp_adam", "dp_muon", "prism_muon"])
def test_the_clip_norm_then_has_no_effect(name):
  params = mixed_params()
  grads = jax.tree.map(lambda g: 0.05 * g, gradients_like(params, 4))

  def update(clip_norm, clipping):
    options = {"clip_norm": clip_norm, "clipping": clipping, "key": KEY}
    tx = getattr(dpgeo, name)(0.1, make_plan(0.3, 4), **options)
    return first_update(tx, params, grads)

  assert_close(update(100.0, "automatic"), update(0.1, "automatic"), 1e-4)
  with pytest.raises(AssertionError):
    assert_close(update(100.0, "global"), update(0.1, "global"), 0.1)


def test_mistakes_are_named():
  with pytest.raises(dpgeo.UsageError, match=r"Automatic clipping.*inf"):
    dpgeo.privatize(make_plan(), clip_norm=np.inf, clipping="automatic")
  w = normal(0, 3, 4)
  summed = first_update(dpgeo.clip_and_sum(1.0, clipping="automatic"), w, w[None])
  with pytest.raises(dpgeo.UsageError, match="another optimizer"):
    first_update(dpgeo.clip_and_sum(1.0), w, summed)
