"""What the guarantee protects, a record or a person, and which of them are held out.

What becomes of a unit depends on that unit alone.
"""

import collections
import hashlib
import re
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from dpgeo import checks
from dpgeo.data.examples import Examples


def hold_out(examples: Examples, share: float, seed: int) -> tuple[Examples, Examples]:
  """Training and held-out examples, by a hash of each one's person or else its text.

  Taking a fixed number, or going by position, would let one added record move others
  across the split.
  """
  sides: tuple[list[int], list[int]] = [], []
  for i, unit in enumerate(examples.people or examples.rows):
    digest = hashlib.sha256(f"{seed}:{_spelt(unit)}".encode()).digest()
    sides[int.from_bytes(digest[:8]) < share * 2**64].append(i)
  return examples.select(sides[0]), examples.select(sides[1])


def _spelt(unit: Sequence) -> str:
  return unit if isinstance(unit, str) else "\0".join(map(_spelt, unit))


def members(examples: Examples, cap: int) -> Int[np.ndarray, "units *cap"]:
  """Each record's number, counted from 1; or each person's first `cap`, padded by 0."""
  if not examples.people:
    return np.arange(1, len(examples) + 1, dtype=np.int32)
  by_person = collections.defaultdict(list)
  for number, person in enumerate(examples.people, 1):
    by_person[person].append(number)
  table = np.zeros((len(by_person), cap), np.int32)
  for row, numbers in zip(table, by_person.values(), strict=True):
    row[: len(numbers)] = numbers[:cap]

  if over := [
    len(numbers) - cap for numbers in by_person.values() if len(numbers) > cap
  ]:
    checks.notify(
      f"{len(over):,} people have more than data.max_records_per_person={cap} records. "
      f"Their {sum(over):,} later records are not used."
    )
  _check_spellings(examples, {person: own[0] for person, own in by_person.items()})
  return table


def _check_spellings(examples: Examples, first_records: dict[str, int]) -> None:
  """One person under two identifiers would get the guarantee of neither."""
  seen: dict[str, int] = {}
  for person, number in first_records.items():
    loose = re.sub(r"^0+(?=.)|\.0+$|\s", "", person.casefold())
    if (other := seen.setdefault(loose, number)) != number:
      lines = examples.lines[other - 1], examples.lines[number - 1]
      checks.notify(
        f"Warning: in {examples.source}, the people at {lines[0]} and {lines[1]} (by "
        "line or row) differ only in case, spaces or zeros, and count as two. If they "
        "are one, spell them alike, or the guarantee does not hold for them."
      )
      return
