"""Reads from a compiled program what its devices send each other."""

import math
import re
from typing import NamedTuple

_OPERATION = re.compile(
  r"= (?P<result>.*?) (?P<kind>all-gather|all-reduce|reduce-scatter|all-to-all"
  r"|collective-permute)(?P<start>-start)?\((?P<rest>.*)"
)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")


class Collective(NamedTuple):
  """One exchange.

  Attributes:
    kind: XLA's name for it.
    bytes: what one device receives, with the usual ring algorithms.
    in_microbatch: whether it is repeated for every microbatch.
  """

  kind: str
  bytes: float
  in_microbatch: bool


def collectives(program: str) -> list[Collective]:
  """Those in the text of an executable. One in a loop is listed once."""
  found = {}
  for number, match in enumerate(map(_OPERATION.search, program.splitlines())):
    if match is None:
      continue
    kind, rest = match["kind"], match["rest"]
    sizes = [
      math.prod(map(int, filter(None, shape.split(",")))) * int(bits or 8) / 8
      for bits, shape in _ARRAY.findall(match["result"])
    ]
    size = max(sizes) if match["start"] else sum(sizes)  # A start also lists its input.
    n = _group_size(rest)
    share = {
      "all-reduce": 2 * (n - 1) / n,
      "reduce-scatter": n - 1,
      "collective-permute": 1,
    }.get(kind, (n - 1) / n)
    # A TPU's program repeats an exchange in each of the fusions that it overlaps.
    channel = re.search(r"chain_id=\"(\d+)\"", rest)
    found[channel[0] if channel else number] = Collective(
      kind, share * size, "/microbatch/" in rest
    )
  return list(found.values())


def _group_size(attributes: str) -> int:
  if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", attributes):
    return listed[1].count(",") + 1
  if shaped := re.search(r"replica_groups=\[\d+,(\d+)\]", attributes):
    return int(shaped[1])
  if named := re.search(r"replica_groups=mesh\[(.*?)\].*? \{(.*?)\}", attributes):
    sizes = dict(re.findall(r"'(\w+)'=(\d+)", named[1]))
    axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", named[2])
    return math.prod(int(part or sizes[name]) for name, part in axes)
  if "source_target_pairs" in attributes:
    return 2
  raise ValueError(f"The groups of this exchange are in an unknown form: {attributes}")
