import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpgeo.sweeps import tuning


def search(nll, start, trials):
  tried = {start: nll(start)}
  while len(tried) < trials:
    rate = tuning.next_rate(tried)
    assert rate not in tried
    tried[rate] = nll(rate)
  return tried


@given(st.floats(1e-5, 1e-1))
def test_the_search_closes_in_on_the_best_rate_from_either_side(best):
  tried = search(lambda rate: math.log(rate / best) ** 2, 1e-3, 10)
  assert tuning.is_bracketed(tried)
  assert abs(math.log(tuning.best_rate(tried) / best)) < math.log(1.2)


def test_it_backs_away_from_rates_that_diverge():
  tried = search(lambda rate: math.inf if rate > 0.2 else -rate, 1.0, 4)
  assert list(tried) == [1.0, 0.33, 0.11, 0.037]
  assert tuning.best_rate(tried) == 0.11


@pytest.mark.parametrize("nll", [lambda _: 1.0, lambda rate: abs(rate - 1)])
def test_it_never_repeats_a_rate(nll):
  assert len(search(nll, 1.0, 80)) == 80
