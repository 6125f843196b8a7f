"""One example moves the clipped sum by at most `clip_norm`, whatever its gradient."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dpgeo
from dpgeo.gradients import outer_products
from tests.helpers import flat, make_plan, norm, normal

TOKENS, VOCAB, WIDTH, WIDE = 6, 11, 8, 5000
CLIP_NORM = 0.5
ROUNDING = 1 + 1e-5

PARAMS = {
  "tied": normal(0, VOCAB, WIDTH),
  "wide": normal(1, WIDTH, WIDE),
  "stack": normal(2, 2, WIDTH, 3),
  "bias": normal(3, WIDTH),
  "adapter": {"lora_a": normal(4, WIDTH, 2), "lora_b": normal(5, 2, VOCAB)},
}


def loss(dtype, params, e):
  """Linear in each weight, so an example spells out its own outer products."""
  p = jax.tree.map(lambda x: x.astype(dtype), params)
  x, y = e["x"].astype(dtype), e["y"].astype(dtype)
  low = x @ p["adapter"]["lora_a"] @ p["adapter"]["lora_b"]
  terms = {
    "head": (x @ p["tied"].T) * y[:, :VOCAB],
    "lookup": p["tied"][e["ids"]] * e["rows"].astype(dtype),
    "wide": (x @ p["wide"]) * y,
    "rest": jnp.sum(low * y[:, :VOCAB])
    + jnp.sum(x @ p["stack"])
    + jnp.sum(x * p["bias"]),
  }
  return sum(
    e["use"][name] * jnp.sum(t).astype(jnp.float32) for name, t in terms.items()
  )


def example(seed, left, right, gap, form, uses, poison):
  rng = np.random.default_rng(seed)
  x, y = rng.normal(size=(TOKENS, WIDTH)), rng.normal(size=(TOKENS, WIDE))
  ids, rows = rng.integers(-20, 20, TOKENS), rng.normal(size=(TOKENS, WIDTH))
  if form == "tokens cancel":
    x[3:], y[3:] = x[:3], -y[:3] + gap * y[3:]
    ids[3:], rows[3:] = ids[:3], -rows[:3] + gap * rows[3:]
  elif form == "tied terms cancel":
    ids = rng.integers(0, 3, TOKENS)
    y[:, :VOCAB], rows = np.eye(VOCAB)[ids], -x + gap * rows
  elif form == "tokens align":
    x[:], y[:], ids[:], rows[:] = x[0], y[0], 2, x[0]
  with np.errstate(over="ignore"):
    e = {"x": x * left, "y": y * right, "rows": rows * left * right}
    e = {name: np.float32(value) for name, value in e.items()}
  if poison:
    e[poison[0]][0, 0] = poison[1]
  use = {name: np.float32(name in uses) for name in ("head", "lookup", "wide", "rest")}
  return e | {"ids": np.int32(ids), "use": use}


def powers(low, high):
  return st.integers(low, high).map(lambda k: 10.0**k)


SIZES = powers(-2, 6) | powers(-38, 37)
EXAMPLES = st.builds(
  example,
  seed=st.integers(0, 2**16),
  left=SIZES,
  right=SIZES,
  gap=powers(-8, -1),
  form=st.sampled_from(["plain", "tokens cancel", "tied terms cancel", "tokens align"]),
  uses=st.sampled_from(
    [["wide"], ["head", "lookup"], ["head", "lookup", "wide", "rest"]]
  ),
  poison=st.sampled_from([None] * 9 + [("x", np.nan), ("y", np.inf), ("rows", np.nan)]),
)
MATES = [example(i, 1, 1, 1, "plain", ["head", "wide", "rest"], None) for i in (1, 2)]


def make_sum(route, method, dtype):
  make = dpgeo.prism if method == "prism" else dpgeo.dp_sgd
  clipping = {
    "prism": "global",
    "automatic blocks": dpgeo.PerMatrix(automatic=True),
  }.get(method, method)
  state = make(1.0, make_plan(), clip_norm=CLIP_NORM, clipping=clipping).init(PARAMS)
  one = functools.partial(loss, dtype)

  @jax.jit
  def total(batch, mask):
    if route != "vmap":
      gradient = dpgeo.clipped_sum(one, microbatch_size=2, strategy=route)
      return gradient(PARAMS, state, batch, mask=mask)
    grads = jax.vmap(jax.grad(one), (None, 0))(PARAMS, batch)
    return dpgeo.clip_and_sum(CLIP_NORM).update(grads, state[0][0], PARAMS, mask=mask)[
      0
    ]

  return total


cached_sum = functools.cache(make_sum)


def among_mates(e):
  return jax.tree.map(lambda *xs: np.stack(xs), MATES[0], e, MATES[1])


def shift(total, e):
  batch = among_mates(e)
  present, absent = (
    flat(total(batch, np.array([True, x, True]))) for x in (True, False)
  )
  return norm(present - absent)


@pytest.mark.parametrize(
  ("route", "method", "dtype"),
  [
    ("vmap", "global", "float32"),
    ("vmap", "per_matrix", "bfloat16"),
    ("vmap", "prism", "float32"),
    ("dense", "global", "float32"),
    ("auto", "prism", "bfloat16"),
    ("one_pass", "global", "float32"),
    ("one_pass", "global", "bfloat16"),
    ("one_pass", "global", "float16"),
    ("one_pass", "per_matrix", "float32"),
    ("one_pass", "per_matrix", "bfloat16"),
    ("vmap", "automatic", "float32"),
    ("one_pass", "automatic", "float16"),
    ("one_pass", "automatic blocks", "bfloat16"),
  ],
)
@given(e=EXAMPLES)
def test_one_example_moves_the_sum_by_at_most_the_clip_norm(route, method, dtype, e):
  assert shift(cached_sum(route, method, dtype), e) <= CLIP_NORM * ROUNDING


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("poison", [("x", np.nan), ("y", np.inf), ("rows", np.nan)])
def test_a_non_finite_example_contributes_exactly_zero_in_one_pass(dtype, poison):
  e = example(0, 1, 1, 1, "tokens align", ["head", "lookup", "wide"], poison)
  idle = example(0, 1, 1, 1, "plain", [], None)
  total, mask = cached_sum("one_pass", "global", dtype), np.ones(3, bool)
  np.testing.assert_array_equal(*(flat(total(among_mates(x), mask)) for x in (e, idle)))


@pytest.mark.parametrize(("dtype", "least"), [("float32", 0.999), ("bfloat16", 0.98)])
def test_an_ordinary_example_uses_nearly_all_of_the_bound(dtype, least):
  e = example(0, 1, 1, 1, "plain", ["head", "lookup", "wide", "rest"], None)
  assert shift(cached_sum("one_pass", "global", dtype), e) >= least * CLIP_NORM


@pytest.mark.parametrize(
  ("form", "uses"),
  [("tokens cancel", ["wide"]), ("tied terms cancel", ["head", "lookup"])],
)
def test_without_the_guard_cancelling_gradients_break_the_bound(
  form, uses, monkeypatch
):
  cases = [example(seed, 1e6, 1, 1e-4, form, uses, None) for seed in range(10)]
  guarded = cached_sum("one_pass", "global", "float32")
  assert max(shift(guarded, e) for e in cases) <= CLIP_NORM * ROUNDING
  monkeypatch.setattr(outer_products, "_roundoff", lambda _: 0.0)
  unguarded = make_sum("one_pass", "global", "float32")
  assert max(shift(unguarded, e) for e in cases) > 10 * CLIP_NORM
