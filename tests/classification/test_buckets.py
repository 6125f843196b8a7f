"""The lengths to which a classifier's records are padded."""

import pytest

from dpgeo.configs import classify
from dpgeo.settings.config import read
from dpgeo.tasks.classification import defaults
from dpgeo.tasks.classification.texts import ladder


def lengths(longest, most):
  return [bucket.length for bucket in ladder(longest, most)]


@pytest.mark.parametrize(
  ("most", "expected"),
  [
    (1, [256]),
    (3, [64, 128, 256]),
    (None, [16, 32, 64, 128, 256]),
    (8, [8, 12, 16, 24, 32, 64, 128, 256]),
    (11, [8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256]),
  ],
)
def test_more_buckets_go_between_the_shortest(most, expected):
  assert lengths(256, most) == expected


def test_every_ladder_rises_to_the_longest_record():
  for longest in range(8, 520):
    for most in range(1, 20):
      found = lengths(longest, most)
      assert found == sorted(set(found)) and found[-1] == longest
      assert len(found) <= most and found[0] >= 8


@pytest.mark.parametrize(
  ("records", "changes", "expected"),
  [
    (2000, {}, 11),
    (1000, {}, 6),
    (2000, {"train.steps": 5}, 6),
    (2000, {"privacy.scale_down": 8}, 6),
    (2000, {"train.buckets": 2}, 2),
  ],
)
def test_only_a_long_run_of_large_batches_on_a_cpu_gets_many(
  records, changes, expected, monkeypatch
):
  monkeypatch.setattr("dpgeo.on_cpu.is_backend", lambda: True)
  settings = read(classify.get_config()).replace(changes)
  assert defaults.resolve(settings, records).train.buckets == expected
