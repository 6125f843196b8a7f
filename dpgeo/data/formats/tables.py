"""CSV and TSV. The header alone decides the delimiter and the columns."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from dpgeo import checks
from dpgeo.data.formats import streams
from dpgeo.data.formats.record import (
  MAX_CHARACTERS,
  SAME_NAME,
  TOO_LARGE,
  BadRecord,
  Numbered,
  Record,
  column_key,
)

_DELIMITERS = ",\t;|"
_MAX_TITLE_LINES = 20
_LONGEST_HEADER = 100_000

_QUOTES = (
  "a quotation mark is not closed, or text follows it. Put quotes around the whole "
  'value, and write a quote inside it as "".'
)
# A cell such as `"Hello," she said`, which no program that quotes its cells writes.
_UNQUOTED = re.compile(r'(?:^|\t)"[^"\t]*"[^"\t\n]')


def read(path: Path, encoding: str, headers: Collection[Collection[str]]) -> Numbered:
  """The rows below the header, which is the first line to hold one of `headers`."""
  csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS + 1))
  lines = streams.lines(path, encoding, MAX_CHARACTERS + 1)
  top = _top(lines)
  delimiters = "\t,;|" if streams.format_suffix(path) != ".csv" else _DELIMITERS
  if top and (hint := re.fullmatch(r'"?sep=(.)"?\1*\n', top[0], re.I)):  # Excel's.
    delimiters, top[0] = hint[1], "\n"
  at, delimiter = _find_header(top, delimiters, headers)
  if any(line.strip(delimiters + " \n") for line in top[:at]):
    checks.notify(f"{path}: the header is line {at + 1}. What is above it was skipped.")

  rows = _rows(itertools.chain(top[at:], lines), at + 1, delimiter)
  yield from _records(rows, delimiter, path)


def _records(
  rows: Iterator[tuple[int, list[str]]], delimiter: str, path: Path
) -> Numbered:
  number, header = next(rows, (1, []))
  names = [column_key(name) for name in header]
  while names and not names[-1]:
    names.pop()
  named, longest = {*names} - {""}, max(map(len, header), default=0) + 20
  if len(named) < len(names) - names.count(""):
    raise BadRecord(number, SAME_NAME)

  repeats, swallowing = 0, []
  for number, row in rows:
    spilt = any(cell.strip() for cell in row[len(names) :])
    if spilt or not len(names) <= len(row) <= len(header):
      raise BadRecord(
        number,
        f"{len(row)} values under {len(names)} column names. Give each row every "
        "column, delete totals and footers, and put quotes around values that hold a "
        "delimiter or a line break.",
      )
    if len(named) > 1 and max(map(len, row)) < longest:
      keys = [column_key.__wrapped__(cell) for cell in row[: len(names)]]  # Uncached.
      if keys == names:  # Files that were joined.
        repeats += 1
        continue
      if {*keys} - {""} == named:
        raise BadRecord(
          number,
          "the header is repeated in another order. Give the files that were joined "
          "here the same order of columns.",
        )
    if any(_holds_rows(cell, delimiter, len(header)) for cell in row if "\n" in cell):
      swallowing.append(number)
    record = Record(zip(names, row, strict=False))
    record.pop("", None)  # An index, as pandas writes it.
    yield number, record

  if repeats:
    checks.notify(f"{path}: {repeats:,} rows that repeat the header were skipped.")
  if swallowing:
    checks.notify(
      f"Warning: in {path}, {len(swallowing):,} quoted values have lines that look "
      f"like rows, the first at line {swallowing[0]}. Check there that a stray "
      "quotation mark has not joined several records, or people, into one."
    )


def _holds_rows(cell: str, delimiter: str, width: int) -> bool:
  """Whether each later line has a row's delimiters, the first with no space after."""
  _, *lines, last = cell.split("\n")
  tight = re.compile(rf"[^{re.escape(delimiter)}]*{re.escape(delimiter)}(?! )")
  whole = all(line.count(delimiter) >= width - 1 for line in lines)
  return width > 1 and whole and bool(tight.match(lines[0] if lines else last))


def _top(lines: Iterator[str]) -> list[str]:
  """The lines among which the header must be."""
  top, filled = [], 0
  for line in lines:
    top.append(line)
    filled += bool(line.strip(_DELIMITERS + " \n"))
    if filled > _MAX_TITLE_LINES or len(line) > _LONGEST_HEADER or len(top) > 10**5:
      break
  return top


def _find_header(
  top: list[str], delimiters: str, headers: Collection[Collection[str]]
) -> tuple[int, str]:
  """The header's index and its delimiter."""
  candidates = [
    (at, delimiter, cells)
    for at, line in enumerate(top)
    for delimiter, cells in _splits(line, delimiters)
    if cells
  ]
  matches = [
    (at, delimiter, cells)
    for at, delimiter, cells in candidates
    for header in headers
    if cells.issuperset(header)
    # One name can also be a value, in a row below a header that is as wide.
    if len(header) > 1
    or not any(
      a < at and d == delimiter and len(c) >= len(cells) for a, d, c in candidates
    )
  ]
  if matches:  # A lone name above a row that has it among others is a title.
    return min(matches, key=lambda match: len(match[2]) == 1)[:2]
  # With no names to go by, a title is a lone cell above two rows of several.
  wide = [(at, delimiter) for at, delimiter, cells in candidates if len(cells) > 1]
  for at, delimiter in wide[:1]:
    below = sum(d == delimiter for _, d in wide)
    if below > 1 and (at <= 5 or at == candidates[0][0]):
      return at, delimiter
  return candidates[0][:2] if candidates else (len(top), delimiters[0])


def _splits(line: str, delimiters: str) -> list[tuple[str, set[str]]]:
  """The line's names under each delimiter, the most names first."""
  splits = []
  for delimiter in delimiters if line.strip(delimiters + " \n") else "":
    (cells,) = csv.reader(
      [line[:_LONGEST_HEADER].rstrip("\n")], delimiter=delimiter, skipinitialspace=True
    )
    names = {column_key.__wrapped__(cell) for cell in cells} - {""}
    splits.append((len(cells), delimiter, names))
  return [split[1:] for split in sorted(splits, key=lambda split: -split[0])]


def _rows(
  lines: Iterator[str], first: int, delimiter: str
) -> Iterator[tuple[int, list[str]]]:
  """The rows that are not blank, each with the number of its first line."""
  number, size = first, 0

  def feed() -> Iterator[str]:
    nonlocal size
    for line in lines:
      if not size:
        line = line.removeprefix("\ufeff")  # Where files were joined.
      if not size and delimiter == "\t" and _UNQUOTED.search(line):
        cells = line.rstrip("\n").replace('"', '""').split("\t")
        line = "\t".join(f'"{cell}"' for cell in cells)
      if (size := size + len(line)) > MAX_CHARACTERS:
        raise BadRecord(number, TOO_LARGE)
      yield line

  reader = csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True)
  try:
    for row in reader:
      # Without quoting, a stray quotation mark swallows the records up to the next.
      if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in row):
        raise BadRecord(number, _QUOTES)
      if any(cell.strip() for cell in row):
        yield number, row
      number, size = first + reader.line_num, 0
  except csv.Error:
    raise BadRecord(number, _QUOTES) from None
