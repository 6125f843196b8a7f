"""The original E2E NLG data (Novikova, Dušek and Rieser, 2017; CC BY-SA 4.0)."""

import dataclasses
import hashlib
import os
import re
import urllib.request
from pathlib import Path

from dpgeo import checks, files
from dpgeo.data.examples import Examples, read_examples
from dpgeo.data.templates import Template

# The layout of Li et al. (2022).
TEMPLATE = Template(prompt=" {mr} <eos>", completion=" {ref} ")

_URL = "https://raw.githubusercontent.com/tuetschek/e2e-dataset/master/"
_FILES = {"train": "trainset.csv", "eval": "devset.csv"}
_SHA256 = {
  "train": "f27d48df45815288ab15619d47a79028c300fbb7f42e373668aba0b98c1d57c6",
  "eval": "fc26b78cdb849c80545f513b223d1e051138b43882eeb79e3eb153e689c864f9",
}


def read(path: str | Path) -> Examples:
  """A file with the columns `mr` and `ref`."""
  return linearized(read_examples(path, TEMPLATE))


def linearized(examples: Examples) -> Examples:
  """`a[x], b[y]` becomes `a : x | b : y`."""
  rows = [(_linearize(mr), ref) for mr, ref in examples.rows]
  return dataclasses.replace(examples, rows=rows)


def load(split: str, data_dir: str | Path | None) -> Examples:
  """The training or development set, from `data_dir` or else downloaded once."""
  if not data_dir:
    return read(_download(split))
  plain = Path(data_dir).expanduser() / "e2e" / _FILES[split]
  for path in (plain, plain.with_suffix(".csv.xz")):
    if path.exists():
      return read(path)
  raise checks.UsageError(
    f"{plain} does not exist, nor its .xz. Give --data_dir the folder that holds e2e/, "
    "or leave it out to download the files."
  )


def _linearize(mr: str) -> str:
  slots = re.findall(r"\s*([^\[\],]+)\[([^\]]*)\]", mr)
  return " | ".join(f"{key} : {value}" for key, value in slots) or mr


def _download(split: str) -> Path:
  cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
  path, url = cache / "dpgeo" / "e2e" / _FILES[split], _URL + _FILES[split]
  if not path.exists():
    remedy = f"Put the file at DIR/e2e/{path.name} and pass --data_dir=DIR."
    try:
      with urllib.request.urlopen(url, timeout=60) as response:
        content = response.read()
    except OSError as error:
      raise checks.UsageError(
        f"Could not download {url} ({error}). {remedy}"
      ) from error
    if hashlib.sha256(content).hexdigest() != _SHA256[split]:
      raise checks.UsageError(f"{url} is not the published file. {remedy}")
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_whole(path, content)
  return path
