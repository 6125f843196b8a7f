import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dpgeo
from tests.helpers import (
  BASELINES,
  OPTIMIZERS,
  assert_close,
  first_update,
  flat,
  gradients_like,
  make_plan,
  mixed_params,
  norm,
)

STACKED = {
  "a": np.zeros((3, 4), np.float32),
  "bias": np.zeros(4, np.float32),
  "gain": np.zeros((), np.float32),
  "stack": np.zeros((2, 4, 3), np.float32),
}


def block_norms(total):
  rest = total["bias"], total["gain"]
  return [norm(total["a"]), *map(norm, total["stack"]), norm(rest)]


def test_the_sum_is_that_of_each_example_clipped_alone():
  params = mixed_params()
  sizes = np.array([1e-3, 1, 100, 0.1], np.float32)
  grads = jax.tree.map(lambda g: (g.T * sizes).T, gradients_like(params, 4))
  rows = [flat(jax.tree.map(lambda g, i=i: g[i], grads)) for i in range(4)]
  expected = sum(g * min(1, 2 / np.linalg.norm(g)) for g in rows)
  summed = first_update(dpgeo.clip_and_sum(2.0), params, grads)
  assert summed.bound == 2
  assert_close(summed.total, expected, 1e-6)


def test_blocks_share_the_bound_and_each_stacked_layer_counts():
  tx = dpgeo.clip_and_sum(0.5, clipping="per_matrix")
  total = first_update(tx, STACKED, gradients_like(STACKED, 1)).total
  assert block_norms(total) == pytest.approx([0.25] * 4)
  assert norm(total) == pytest.approx(0.5)


def test_weights_divide_the_bound():
  weights = {"a": 4.0, "bias": None, "gain": None, "stack": np.array([2.0, 1.0])}
  tx = dpgeo.clip_and_sum(0.5, clipping=dpgeo.PerMatrix(weights=weights, rest_weight=2))
  total = first_update(tx, STACKED, gradients_like(STACKED, 1)).total
  assert block_norms(total) == pytest.approx([0.4, 0.2, 0.1, 0.2])


def test_a_small_block_is_left_alone_while_another_is_clipped():
  grads = gradients_like(STACKED, 1)
  grads["a"] *= 1e-3
  total = first_update(
    dpgeo.clip_and_sum(1.0, clipping="per_matrix"), STACKED, grads
  ).total
  np.testing.assert_array_equal(total["a"], grads["a"][0])
  assert block_norms(total)[1:3] == pytest.approx([0.5, 0.5])


@pytest.mark.parametrize("clipping", ["global", "per_matrix"])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_non_finite_or_masked_example_contributes_exactly_zero(clipping, bad):
  tx, grads = dpgeo.clip_and_sum(1.0, clipping=clipping), gradients_like(STACKED, 3)
  mask = np.array([True, False, True])
  expected = flat(first_update(tx, STACKED, grads, mask=mask))
  grads["stack"][1, 0, 0, 0] = bad
  np.testing.assert_array_equal(flat(first_update(tx, STACKED, grads)), expected)
  np.testing.assert_array_equal(
    flat(first_update(tx, STACKED, grads, mask=mask)), expected
  )


def test_a_mask_cannot_weigh_an_example_up():
  grads = gradients_like(STACKED, 1)
  summed = first_update(dpgeo.clip_and_sum(1.0), STACKED, grads, mask=np.array([50.0]))
  assert norm(summed) == pytest.approx(1)


def test_sums_add_and_pass_through_only_under_the_same_rule():
  tx, grads = dpgeo.clip_and_sum(1.0), gradients_like(STACKED, 4)
  halves = [
    first_update(tx, STACKED, grads, mask=np.arange(4) % 2 == i) for i in (0, 1)
  ]
  assert_close(
    first_update(tx, STACKED, halves[0] + halves[1]), first_update(tx, STACKED, grads)
  )
  for other in (
    dpgeo.clip_and_sum(0.5),
    dpgeo.clip_and_sum(1.0, clipping="per_matrix"),
  ):
    with pytest.raises(dpgeo.UsageError, match="another optimizer"):
      first_update(other, STACKED, halves[0])
    with pytest.raises(dpgeo.UsageError, match="another optimizer"):
      halves[0] + first_update(other, STACKED, grads)


@pytest.mark.parametrize("name", OPTIMIZERS + BASELINES)
def test_an_averaged_gradient_is_refused(name):
  params = mixed_params()
  tx = getattr(dpgeo, name)(0.1, make_plan(), clip_norm=1.0)
  with pytest.raises(dpgeo.UsageError, match=r"\(6, 2\).*already averaged.*jax.vmap"):
    first_update(tx, params, params)


def test_an_averaged_square_gradient_is_refused_without_the_parameters():
  tx, w = dpgeo.privatize(make_plan(), clip_norm=1.0), jnp.ones((4, 4))
  with pytest.raises(dpgeo.UsageError, match="already averaged"):
    tx.update(w, tx.init(w))


def test_a_mechanism_under_partition_is_refused():
  sgd = dpgeo.dp_sgd(1.0, make_plan(), clip_norm=1.0)
  params = {"a": jnp.ones(2), "b": jnp.ones(2)}
  tx = optax.partition({"a": sgd, "b": sgd}, {"a": "a", "b": "b"})
  with pytest.raises(dpgeo.UsageError, match=r"under optax.partition"):
    first_update(tx, params, gradients_like(params, 3))


@pytest.mark.parametrize(
  ("options", "message"),
  [
    ({"clip_norm": 0}, "clip_norm=0 "),
    ({"clip_norm": np.nan}, "clip_norm=nan"),
    ({"clip_norm": np.inf}, "clip_norm=inf gives no privacy"),
    ({"clip_norm": 1, "clipping": "per_matrx"}, "Did you mean 'per_matrix'"),
    ({"clip_norm": 1, "clipping": dpgeo.PerMatrix(rest_weight=-1)}, "rest_weight=-1"),
    ({"clip_norm": 1, "key": 7}, "not int"),
  ],
)
def test_wrong_arguments(options, message):
  with pytest.raises(dpgeo.UsageError, match=message):
    dpgeo.privatize(make_plan(1.0), **options).init(STACKED)


def test_a_padded_batch_without_its_mask_gets_a_warning():
  plan, w = make_plan(1.0, lot_size=20), jnp.ones(1)
  tx = dpgeo.privatize(plan, clip_norm=1)
  batch, _ = next(dpgeo.poisson_lots(plan, np.ones((1000, 1), np.float32)))
  with pytest.warns(match="without mask="):
    tx.update(batch, tx.init(w))
  with pytest.warns(match="without mask="):
    dpgeo.clipped_sum(jnp.vdot)(w, tx.init(w), batch)


def test_complex_gradients_are_refused():
  with pytest.raises(dpgeo.UsageError, match="Complex"):
    first_update(dpgeo.clip_and_sum(1), jnp.zeros(2), jnp.array([[1e3, 1e3j]]))
