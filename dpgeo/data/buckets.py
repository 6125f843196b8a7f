"""The few shapes to which records are padded.

A record's bucket follows from its own counts and from public settings alone, so that no
record changes even the rounding of another's gradient.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

_SHORTEST = 50
_FINE, _COARSE = (1 / 4, 3 / 8, 1 / 2, 3 / 4), (1 / 8, 1 / 4, 1 / 2)


class Bucket(NamedTuple):
  """Room for so many tokens, of which so many are targets."""

  length: int
  targets: int


def ladder(max_length: int, target_share: float = 1.0) -> tuple[Bucket, ...]:
  """Up to four buckets, from the smallest. The last holds any record.

  The others have room for targets in `target_share` of their length.
  """
  shares = _COARSE if max_length >= 4 * _SHORTEST else _FINE
  lengths = [n for share in shares if (n := int(share * max_length)) >= _SHORTEST]
  smaller = [Bucket(n, math.ceil(target_share * n)) for n in lengths]
  return (*smaller, Bucket(max_length, max_length))


def first_fit(buckets: Sequence[Bucket], length: Any, targets: Any) -> Any:
  """The index of the first bucket with room, for NumPy or JAX arrays of counts."""
  index = 0 * length
  for bucket in buckets:  # Each has at least the room of the one before.
    index += (length > bucket.length) | (targets > bucket.targets)
  return index
