import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dpgeo
from tests.helpers import KEY, assert_close, make_plan, normal, run

PARAMS = normal(0, 300)
LOTS = [0.2 * normal(t, 1, 300) for t in range(1, 6)]
SCHEDULE = optax.linear_schedule(0.1, 0.01, 5)


@pytest.mark.parametrize(
  ("private", "options", "plain"),
  [
    (dpgeo.dp_sgd, {"momentum": 0.9}, optax.sgd(SCHEDULE, 0.9)),
    (dpgeo.dp_adam, {}, optax.adam(SCHEDULE)),
    (
      dpgeo.dp_adam,
      {"weight_decay": 0.3, "b1": 0.5},
      optax.adamw(SCHEDULE, 0.5, weight_decay=0.3),
    ),
    (dpgeo.dp_muon, {"weight_decay": 0.3}, optax.adamw(SCHEDULE, weight_decay=0.3)),
  ],
)
def test_without_noise_or_clipping_they_are_optax_s_optimizers(private, options, plain):
  found, _ = run(private(SCHEDULE, make_plan(), clip_norm=1e6, **options), PARAMS, LOTS)
  assert_close(found, run(plain, PARAMS, [g[0] for g in LOTS])[0], 1e-6)


@pytest.mark.parametrize(("floor", "gamma"), [(None, 0.001), (0.02, 0.02)])
def test_dp_adam_bc_takes_the_noise_out_of_the_second_moment(floor, gamma):
  plan, options = (
    make_plan(0.04, lot_size=2),
    {"clip_norm": 5.0, "key": KEY},
  )  # τ = 0.1.
  tx = dpgeo.dp_adam(0.1, plan, subtract_noise=True, variance_floor=floor, **options)

  mechanism = dpgeo.privatize(plan, **options)
  state, expected, m, v = mechanism.init(PARAMS), np.float64(PARAMS), 0, 0
  for t, grads in enumerate(LOTS, 1):
    g, state = mechanism.update(jnp.asarray(grads), state)
    m, v = 0.9 * m + 0.1 * np.float64(g), 0.999 * v + 0.001 * np.float64(g) ** 2
    expected -= (
      0.1 * m / (1 - 0.9**t) / np.sqrt(np.maximum(v / (1 - 0.999**t) - 0.01, gamma))
    )
  assert_close(run(tx, PARAMS, LOTS)[0], expected, 1e-4)
