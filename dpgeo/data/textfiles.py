"""Reads a text file however it was compressed or encoded, or says why it cannot."""

import bz2
import codecs
import gzip
import lzma
import zlib
from collections.abc import Callable
from pathlib import Path

from dpgeo import checks

DECOMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
  ".gz": gzip.decompress,
  ".bz2": bz2.decompress,
  ".xz": lzma.decompress,
}

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
  (codecs.BOM_UTF32_LE, "utf-32"),
  (codecs.BOM_UTF32_BE, "utf-32"),
  (codecs.BOM_UTF16_LE, "utf-16"),
  (codecs.BOM_UTF16_BE, "utf-16"),
)


def format_suffix(path: Path) -> str:
  """The suffix that names the format: ".csv" for notes.CSV.gz."""
  if path.suffix.lower() in DECOMPRESSORS:
    path = path.with_suffix("")
  return path.suffix.lower()


def read_text(path: Path) -> str:
  """The file's text, with "\\n" ending its lines. Errors never quote the contents."""
  try:
    raw = DECOMPRESSORS.get(path.suffix.lower(), bytes)(path.read_bytes())
  except FileNotFoundError:
    raise checks.UsageError(f"{path} does not exist. Check the path.") from None
  except (OSError, EOFError, ValueError, lzma.LZMAError, zlib.error) as error:
    cause = (
      getattr(error, "strerror", None) or "it is damaged, or not what its name says"
    )
    raise checks.UsageError(
      f"{path} cannot be read: {cause}. Check the file."
    ) from None

  encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8-sig")
  try:
    text = raw.decode(encoding)
    bad = raw.index(b"\0") if "\0" in text else None  # UTF-16 without its mark.
  except UnicodeDecodeError as error:
    bad = error.start
  if bad is not None:
    line = raw.count(b"\n", 0, bad) + 1
    raise checks.UsageError(
      f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8 (in Excel, "
      "as 'CSV UTF-8')."
    )
  return text.replace("\r\n", "\n").replace("\r", "\n")
