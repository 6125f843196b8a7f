"""Tokenising word by word is only a faster way to the tokenizer's own result."""

import json

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import pre_tokenizers as pre

from dpgeo.data import words
from dpgeo.data.tokens import pack

PARTS = [*"aé1.'\n\r\t\xa0\x1c\u0301中", " ", " ", "  ", "'s", "12", "<t>"]
TEXTS = st.lists(st.sampled_from(PARTS), max_size=20).map("".join)
BYTES = pre.ByteLevel(add_prefix_space=False, use_regex=False)
STAGES = {
  "gpt2": pre.ByteLevel(add_prefix_space=False),
  "smollm2": pre.Sequence([pre.Digits(True), pre.ByteLevel(add_prefix_space=False)]),
} | {
  f"pattern{i}": pre.Sequence([pre.Split(tokenizers.Regex(p), "isolated"), BYTES])
  for i, p in enumerate(sorted(words._PATTERNS))
}


def trained(stage):
  """It merges any two parts that its pre-tokenizer leaves together."""
  tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
  tokenizer.pre_tokenizer, tokenizer.normalizer = BYTES, tokenizers.normalizers.NFC()
  trainer = tokenizers.trainers.BpeTrainer(
    initial_alphabet=BYTES.alphabet(), show_progress=False
  )
  tokenizer.train_from_iterator([a + b for a in PARTS for b in PARTS], trainer)
  tokenizer.pre_tokenizer = stage
  tokenizer.add_tokens(["<t>"])
  return tokenizer, json.loads(tokenizer.to_str())


@pytest.mark.parametrize("name", STAGES)
def test_words_give_the_tokens_of_the_whole(name, monkeypatch):
  monkeypatch.setattr(words, "_MOST_WORDS", 50)
  tokenizer, source = trained(STAGES[name])
  assert words.splits_at_spaces(source)
  encode = words.encoder(tokenizer, source)

  @settings(max_examples=300)
  @given(st.lists(TEXTS, max_size=4))
  def check(texts):
    assert encode(texts) == [pack(tokenizer.encode(text).ids) for text in texts]

  check()


@pytest.mark.parametrize("stage", [BYTES, pre.ByteLevel(), pre.Metaspace(), None])
def test_other_tokenizers_see_the_whole_text(stage):
  assert not words.splits_at_spaces(trained(stage)[1])
