"""Tokenises each distinct word once, where that gives the tokens of the whole text."""

import re
from collections.abc import Callable
from typing import Any

import tokenizers

from dpgeo.data.tokens import pack

Encode = Callable[[list[str]], list[bytes]]

# A word ends only where a space follows something other than white space.
_WORD = re.compile(r"\s*\S+(?:[^\S ]\s*\S*)*|\s+")
_MOST_WORDS = 500_000

# The patterns of Llama 3 and Qwen. Like GPT-2's own, they never join across that end.
_PATTERNS = {
  rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{digits}"
  r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
  for digits in ("", "{1,3}")
}


def encoder(tokenizer: tokenizers.Tokenizer, source: dict[str, Any]) -> Encode:
  """Turns texts into packed tokens with `tokenizer`, whose JSON is `source`."""
  known: dict[str, bytes] = {}

  def whole(texts: list[str]) -> list[bytes]:
    encoded = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    return [pack(encoding.ids) for encoding in encoded]

  def by_words(texts: list[str]) -> list[bytes]:
    if len(known) > _MOST_WORDS:
      known.clear()
    split = list(map(_WORD.findall, texts))
    new = list(set().union(*split).difference(known))
    known.update(zip(new, whole(new), strict=True))
    return [b"".join(map(known.__getitem__, words)) for words in split]

  return by_words if splits_at_spaces(source) else whole


def splits_at_spaces(source: dict[str, Any]) -> bool:
  """Whether a tokenizer is of a kind known to treat each word alone."""
  first = source["pre_tokenizer"] or {}
  stages = first.get("pretokenizers", [first])
  splitters = [
    stage
    for stage in stages
    if (stage.get("type") == "ByteLevel" and stage["use_regex"])
    or (
      stage.get("pattern", {}).get("Regex") in _PATTERNS
      and stage["behavior"] == "Isolated"
    )
  ]
  others = [stage for stage in stages if stage not in splitters]
  added = [token for token in source["added_tokens"] if not token["special"]]
  return (
    bool(splitters)
    and all(stage["type"] in ("ByteLevel", "Digits") for stage in others)
    and not any(stage.get("add_prefix_space") for stage in stages)
    and source["normalizer"] in (None, {"type": "NFC"})
    and not any(" " in t["content"] or t["rstrip"] or t["single_word"] for t in added)
  )
