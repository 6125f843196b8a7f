"""Prompts and completions, and their tokens."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tokenizers
from jaxtyping import Bool, Int

from dpgeo import checks
from dpgeo.data.records import read_records


class TextPair(NamedTuple):
  """What the model is given, and what it should write."""

  prompt: str
  completion: str


class Tokens(NamedTuple):
  """Sequences padded on the right. `is_target` marks the tokens under the loss."""

  ids: Int[np.ndarray, "*records T"]
  is_target: Bool[np.ndarray, "*records T"]


@dataclasses.dataclass(frozen=True)
class Encoded:
  """Tokens, and un-noised counts of records that were cut, or lost all targets."""

  tokens: Tokens
  truncated: int
  without_target: int


def read_pairs(path: str | Path, prompt: str, completion: str) -> list[TextPair]:
  """The two named columns of a file, whatever the case of their names."""
  pairs = []
  for number, record in enumerate(read_records(path), 1):
    values = []
    for column in (prompt, completion):
      found = [value for name, value in record.items() if name.lower() == column]
      if len(found) != 1 or not isinstance(found[0], str):
        raise checks.UsageError(
          f"{path}, record {number}: no single text under {column!r}. Give each record "
          f"the columns {prompt!r} and {completion!r}, named on the first line."
        )
      values.append(found[0].strip())
    pairs.append(TextPair(*values))
  return pairs


def encode(
  pairs: Sequence[TextPair], tokenizer: tokenizers.Tokenizer, eos: int, length: int
) -> Encoded:
  """Lays each pair out as ` prompt <eos> completion <eos>`, in `length` tokens.

  The completion and its closing token are the targets. Each record is cut or padded on
  its own, to a length that does not depend on the data.
  """
  # A copy, set so that a record that spells out a special token stays text.
  tokenizer = tokenizers.Tokenizer.from_str(tokenizer.to_str())
  tokenizer.encode_special_tokens = True
  tokenizer.no_padding()
  tokenizer.no_truncation()

  ids = np.full((len(pairs), length), eos, np.int32)
  is_target = np.zeros((len(pairs), length), bool)
  truncated = 0
  for row, pair in enumerate(pairs):
    prompt, completion = (
      [*tokenizer.encode(f" {_valid(text)} ", add_special_tokens=False).ids, eos]
      for text in pair
    )
    whole = prompt + completion
    ids[row, : len(whole)] = whole[:length]
    is_target[row, len(prompt) : len(whole)] = True
    truncated += len(whole) > length
  return Encoded(Tokens(ids, is_target), truncated, int(np.sum(~is_target.any(axis=1))))


def _valid(text: str) -> str:
  """`text` without lone surrogates, which JSON can spell and tokenizers refuse."""
  return text.encode("utf-8", "replace").decode("utf-8")
