"""Reads a table of records.

The layout is taken from the file's name and header alone, never from its records, so
that one record cannot change how the others are read. Errors give a line's number but
never its contents.
"""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dpgeo import checks
from dpgeo.data import textfiles

Record = dict[str, Any]

_DELIMITERS = ",\t;|"


def read_records(path: str | Path) -> list[Record]:
  """One dict for each record of a CSV, TSV or JSON Lines file.

  The file may be compressed (.gz, .bz2 or .xz). A table's first row names its columns,
  and its values stay text. Blank rows are skipped.
  """
  path = Path(path).expanduser()
  suffix = textfiles.format_suffix(path)
  if suffix not in (".csv", ".tsv", ".jsonl"):
    raise checks.UsageError(
      f"{path} has no known format. Use a .csv, .tsv or .jsonl file, optionally "
      "compressed as .gz, .bz2 or .xz."
    )
  read = _json_lines if suffix == ".jsonl" else _table
  records = list(read(textfiles.read_text(path), path))
  if not records:
    raise checks.UsageError(
      f"{path} holds no records. Check that it is the right file."
    )
  return records


def _json_lines(text: str, path: Path) -> Iterator[Record]:
  for number, line in enumerate(text.split("\n"), 1):
    if line.strip():
      try:
        record = json.loads(line)
      except ValueError:
        record = None
      if not isinstance(record, dict):
        raise checks.UsageError(
          f"{path}, line {number}: this is not a JSON object. Put one whole "
          '{"column": "value"} on each line.'
        )
      yield record


def _table(text: str, path: Path) -> Iterator[Record]:
  rows = _rows(text, path)
  number, header = next(rows, (1, []))
  names = [name.strip() for name in header]
  named = [name for name in names if name]
  if len(set(named)) < len(named):
    raise checks.UsageError(
      f"{path}, line {number}: two columns have the same name. Rename one."
    )
  needed = max((i + 1 for i, name in enumerate(names) if name), default=0)
  for number, row in rows:
    if len(row) < needed or any(cell.strip() for cell in row[len(names) :]):
      raise checks.UsageError(
        f"{path}, line {number}: {len(row)} values under {len(names)} column names. "
        "Start the file with its header, give each row every column, and put quotes "
        "around values that hold a delimiter or a line break."
      )
    if row != header:  # Files that were joined repeat their header.
      yield {name: cell for name, cell in zip(names, row, strict=False) if name}


def _rows(text: str, path: Path) -> Iterator[tuple[int, list[str]]]:
  """The rows that are not blank, each with the number of its first line."""
  lines = io.StringIO(text)
  if hint := re.match(r"sep=(.)\n", text):  # Excel's.
    delimiter = hint[1]
    lines = io.StringIO(text[hint.end() - 1 :])
  else:
    header = next((line for line in io.StringIO(text) if line.strip()), "")
    delimiter = max(_DELIMITERS, key=re.sub(r'"[^"]*"', "", header).count)
    if delimiter not in header and textfiles.format_suffix(path) == ".tsv":
      delimiter = "\t"
  csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
  reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
  number = 1
  try:
    for row in reader:
      # Many programs write TSV without quoting, where a quotation mark is just text.
      if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in row):
        raise csv.Error("A quoted value seems to have swallowed other records.")
      if any(cell.strip() for cell in row):
        yield number, row
      number = reader.line_num + 1
  except csv.Error:
    raise checks.UsageError(
      f"{path}, line {number}: a quotation mark is not closed, or text follows it. "
      'Put quotes around the whole value, and write a quote inside it as "".'
    ) from None
