"""What the guarantee protects, a record or a person, and which of them are held out."""

import collections
import re
import unicodedata

import numpy as np
from jaxtyping import Int

from dpgeo import checks
from dpgeo.data.examples import Examples

_PLACEHOLDERS = {"na", "n/a", "nan", "null", "none", "unknown", "-", "?", "\\n"}


def hold_out(
  examples: Examples, share: float, secret: int
) -> tuple[Examples, Examples]:
  """Training and held-out examples: a uniform draw of `share` of the units.

  The number left to train on is published, so it must not depend on what the records
  say, as it would under a hash of them. The draw is secret: under a known one, a record
  that moved within the file would carry others across the split.
  """
  numbers: dict[object, int] = {}
  owners = examples.people or range(len(examples))
  units = np.array([numbers.setdefault(owner, len(numbers)) for owner in owners])
  count = min(round(share * len(numbers)), len(numbers) - 1)
  held = np.random.default_rng(secret).permutation(len(numbers))[units] < count
  train, held_out = (np.flatnonzero(side).tolist() for side in (~held, held))
  return examples.select(train), examples.select(held_out)


def members(examples: Examples, cap: int) -> Int[np.ndarray, "units *most"]:
  """Each record's number, counted from 1; or each person's first `cap`, padded by 0."""
  if not examples.people:
    return np.arange(1, len(examples) + 1, dtype=np.int32)
  by_person = collections.defaultdict(list)
  for number, person in enumerate(examples.people, 1):
    by_person[person].append(number)
  counts = [len(numbers) for numbers in by_person.values()]
  table = np.zeros((len(counts), min(cap, max(counts))), np.int32)
  for row, numbers in zip(table, by_person.values(), strict=True):
    row[: len(numbers)] = numbers[:cap]
  if over := [count - cap for count in counts if count > cap]:
    checks.notify(
      f"{len(over):,} people have more than data.max_records_per_person={cap} records. "
      f"Their {sum(over):,} later records are not used."
    )
  return table


def check_identifiers(examples: Examples) -> None:
  """Warns of signs that one person is several units, none of which protects them."""
  first_lines: dict[str, int] = {}
  for person, line in zip(examples.people, examples.lines, strict=False):
    first_lines.setdefault(person, line)
  seen: dict[str, int] = {}
  twins = None
  for person, line in first_lines.items():
    if (other := seen.setdefault(_loosely(person), line)) != line:
      twins = twins or (other, line)
  if twins:
    checks.notify(
      f"Warning: in {examples.source}, the people at {twins[0]} and {twins[1]} (by "
      "line or row) differ only in case, spaces or zeros, and count as two. If they "
      "are one, spell them alike, or the guarantee does not hold for them."
    )
  if unknown := [seen[word] for word in _PLACEHOLDERS if word in seen]:
    checks.notify(
      f"Warning: in {examples.source}, the person at line or row {min(unknown)} looks "
      "like a missing value, and counts as one person. If such records are of people "
      "who have others, give them their identifiers or remove them."
    )


def check_disjoint(train: Examples, held_out: Examples) -> None:
  """Warns if the exact held-out NLL would be about people whom the release protects."""
  if shared := len(set(train.people) & set(held_out.people)):
    checks.notify(
      f"Warning: {shared:,} people are in both {train.source} and {held_out.source}. ε "
      "does not cover their held-out NLL: split the files by person, or keep it secret."
    )


def _loosely(person: str) -> str:
  if not person.isascii():
    plain = unicodedata.normalize("NFKC", person)
    person = "".join(c for c in plain if unicodedata.category(c) != "Cf")
  return re.sub(r"^0+(?=.)|\.0+$|\s", "", person.casefold())
