import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dpgeo
from tests.helpers import (
  BASELINES,
  KEY,
  OPTIMIZERS,
  assert_close,
  flat,
  looped_clipped_sum,
  make_plan,
  mixed_params,
  norm,
  normal,
)

PARAMS, BATCH, FROZEN = mixed_params(), normal(9, 11, 6), normal(8, 5)
MASK = np.array([0, 1, 1, 0, 1, 1, 1, 0, 0, 1, 1], bool)


def loss(p, x, frozen):
  low = x @ p["adapter"]["lora_a"] @ p["adapter"]["lora_b"]
  return jnp.sum(jnp.sin(x @ p["kernel"] + low + p["bias"]) * frozen)


def state_for(params, clip_norm=1.0, **options):
  return dpgeo.privatize(make_plan(), clip_norm=clip_norm, **options).init(params)


@pytest.mark.parametrize("size", [1, 3, 64])
def test_any_microbatch_size_gives_the_sum_over_the_kept_rows(size):
  batch = np.where(MASK[:, None], BATCH, np.nan)
  gradient = dpgeo.clipped_sum(loss, microbatch_size=size)
  summed = gradient(PARAMS, state_for(PARAMS, 10), batch, FROZEN, mask=MASK)
  assert_close(summed, looped_clipped_sum(loss, PARAMS, BATCH[MASK], 10, FROZEN))


@pytest.mark.parametrize("name", OPTIMIZERS + BASELINES)
def test_each_optimizer_makes_the_same_noisy_update_by_either_route(name):
  tx = getattr(dpgeo, name)(0.1, make_plan(0.1, lot_size=8), clip_norm=1.0, key=KEY)
  state, update = tx.init(PARAMS), jax.jit(tx.update)
  grads = jax.vmap(jax.grad(loss), (None, 0, None))(PARAMS, BATCH, FROZEN)
  summed = dpgeo.clipped_sum(loss, microbatch_size=2)(
    PARAMS, state, BATCH, FROZEN, mask=MASK
  )
  assert_close(
    update(summed, state, PARAMS)[0], update(grads, state, PARAMS, mask=MASK)[0], 1e-4
  )


@pytest.mark.parametrize("rows", [0, 11])
def test_an_empty_lot_sums_to_zero(rows):
  mask = np.zeros(rows, bool)
  assert (
    norm(
      dpgeo.clipped_sum(loss)(
        PARAMS, state_for(PARAMS), BATCH[:rows], FROZEN, mask=mask
      )
    )
    == 0
  )


def test_varying_lots_compile_once_even_without_an_outer_jit():
  traces, sizes = [], set()

  def counted(*arguments):
    traces.append(1)
    return loss(*arguments)

  state = state_for(PARAMS)
  for batch, mask in dpgeo.poisson_lots(
    make_plan(lot_size=30), normal(0, 1000, 6), key=KEY
  ):
    dpgeo.clipped_sum(counted, microbatch_size=4)(
      PARAMS, state, batch, FROZEN, mask=mask
    )
    sizes.add(mask.sum())
  assert len(sizes) > 15
  assert len(traces) == 1


def test_padding_is_never_differentiated():
  visits = []

  def watched(p, x, frozen):
    jax.debug.callback(lambda _: visits.append(1), x)
    return loss(p, x, frozen)

  gradient = dpgeo.clipped_sum(watched, microbatch_size=1)
  jax.block_until_ready(gradient(PARAMS, state_for(PARAMS), BATCH, FROZEN, mask=MASK))
  jax.effects_barrier()
  assert len(visits) == MASK.sum()


def working_memory(rows, microbatch_size, strategy):
  params = {"w": jnp.zeros((512, 512))}
  gradient = dpgeo.clipped_sum(
    lambda p, x: jnp.sum(jnp.sin(x @ p["w"])),
    microbatch_size=microbatch_size,
    strategy=strategy,
  )
  batch = jax.ShapeDtypeStruct((rows, 4, 512), jnp.float32)
  compiled = jax.jit(gradient).lower(params, state_for(params), batch).compile()
  return compiled.memory_analysis().temp_size_in_bytes


def test_memory_does_not_grow_with_the_lot_and_one_pass_holds_no_gradients():
  small = working_memory(64, 32, "auto")
  assert working_memory(640, 32, "auto") < 1.01 * small
  assert (
    small < 4 * 512 * 512 * 4 < 32 * 512 * 512 * 4 <= working_memory(64, 32, "dense")
  )


def test_examples_get_keys_of_their_own_that_are_secret_and_new_at_each_step():
  def draw(p, row, key):
    return p[row] * jax.random.uniform(key)

  def draws(state, size=2, key=KEY):
    gradient = dpgeo.clipped_sum(draw, microbatch_size=size)
    return flat(gradient(jnp.zeros(5), state, jnp.arange(5), key=key))

  tx = dpgeo.privatize(make_plan(), clip_norm=1.0)
  state = tx.init(jnp.zeros(5))
  later = tx.update(jnp.zeros((0, 5)), state)[1]
  np.testing.assert_array_equal(draws(state, 2), draws(state, 5))
  others = (
    draws(later),
    draws(tx.init(jnp.zeros(5))),
    draws(state, key=jax.random.key(1)),
  )
  assert len(np.unique([draws(state), *others])) == 20


def test_diagnostics_are_returned_only_on_request():
  arguments = (
    jnp.ones(1),
    state_for(jnp.ones(1)),
    jnp.array([[0.5], [3.0], [4.0], [9.0]]),
  )
  _, found = dpgeo.clipped_sum(jnp.vdot, diagnostics=True)(
    *arguments, mask=np.arange(4) < 3
  )
  assert found == dpgeo.Diagnostics(examples=3, clipped=2, loss_sum=7.5)
  assert len(jax.tree.leaves(dpgeo.clipped_sum(jnp.vdot)(*arguments))) == 1


@pytest.mark.parametrize(
  ("params", "batch", "mask", "message"),
  [
    (PARAMS, {"x": np.ones(3), "y": np.ones(4)}, None, "one row for each example"),
    (PARAMS, BATCH, np.ones(3), r"mask has shape \(3,\) for 11"),
    ({"w": np.ones(3)}, BATCH, None, "differ in shape"),
  ],
)
def test_wrong_arguments(params, batch, mask, message):
  with pytest.raises(dpgeo.UsageError, match=message):
    dpgeo.clipped_sum(loss)(params, state_for(PARAMS), batch, FROZEN, mask=mask)


def test_the_loss_may_be_an_unhashable_object():
  @dataclasses.dataclass
  class Loss:
    sign: float

    def __call__(self, p, x):
      return self.sign * jnp.vdot(p, x)

  assert (
    flat(
      dpgeo.clipped_sum(Loss(-1))(jnp.ones(1), state_for(jnp.ones(1)), jnp.ones((2, 1)))
    )
    == -2
  )
