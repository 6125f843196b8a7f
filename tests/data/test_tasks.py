import functools
import hashlib
import http.server
import threading

import numpy as np
import pytest
import tokenizers

import dpgeo
from dpgeo.data import clinic, e2e
from dpgeo.data.pairs import TextPair, encode
from dpgeo.data.tasks import load_splits

E2E_FILE = 'mr,ref\n"name[The Mill], customer rating[5 out of 5]",It is good.\n'
E2E_PAIRS = [TextPair("name : The Mill | customer rating : 5 out of 5", "It is good.")]


@pytest.fixture
def tokenizer(tiny_gpt2):
  return tokenizers.Tokenizer.from_file(str(tiny_gpt2 / "tokenizer.json"))


def test_the_layout_and_the_targets(tokenizer):
  (ids,), (is_target,) = encode([TextPair("cough", "rest")], tokenizer, 0, 16).tokens
  text = functools.partial(tokenizer.decode, skip_special_tokens=False)
  assert text(ids).startswith(" cough <|endoftext|> rest <|endoftext|>")
  assert text(ids[is_target]) == " rest <|endoftext|>"


def test_a_record_that_spells_a_special_token_stays_text(tokenizer):
  (ids,), (is_target,) = encode(
    [TextPair("a", "<|endoftext|>\ud800")], tokenizer, 0, 40
  ).tokens
  assert np.sum(ids[is_target] == 0) == 1


def test_each_record_is_encoded_alone(tokenizer):
  pairs = [
    TextPair("cough", "rest"),
    TextPair("a", "long " * 50),
    TextPair("long " * 50, "b"),
  ]
  together = encode(pairs, tokenizer, 0, 16)
  assert (together.truncated, together.without_target) == (2, 1)
  for row, pair in enumerate(pairs):
    for alone, joint in zip(
      encode([pair], tokenizer, 0, 16).tokens, together.tokens, strict=True
    ):
      np.testing.assert_array_equal(alone[0], joint[row])


def test_the_clinic_is_repeatable_labelled_and_holds_out_new_records():
  label, train, held_out = load_splits("clinic", "", "", None)
  assert "synthetic" in label
  assert train == clinic.load("train")
  assert len({pair.prompt for pair in train + held_out}) == 10_000 + 64


def test_a_user_s_file_replaces_both_splits(tmp_path):
  path = tmp_path / "mine.csv"
  path.write_text("Completion,id,Prompt\nb,1,a\n")
  assert load_splits("clinic", str(path), "", None) == ("mine.csv", [("a", "b")], [])
  with pytest.raises(dpgeo.UsageError, match="'mr' and 'ref'"):
    load_splits("e2e", str(path), "", None)


def test_the_real_e2e_files(data_dir):
  _, train, held_out = load_splits("e2e", "", "", data_dir)
  assert (len(train), len(held_out)) == (42_061, 4_672)
  assert (
    held_out[0].prompt == "name : Alimentum | area : city centre | familyFriendly : no"
  )
  assert not any("[" in pair.prompt for pair in train)


def test_a_data_dir_without_e2e_is_named(tmp_path):
  with pytest.raises(
    dpgeo.UsageError, match=r"trainset.csv does not exist.*--data_dir"
  ):
    e2e.load("train", tmp_path)


def test_e2e_is_downloaded_once_and_checked(tmp_path, monkeypatch):
  (tmp_path / "trainset.csv").write_text(E2E_FILE)
  handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
  with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setattr(e2e, "_URL", f"http://127.0.0.1:{server.server_port}/")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    try:
      with pytest.raises(dpgeo.UsageError, match=r"Could not download.*--data_dir"):
        e2e.load("eval", None)
      with pytest.raises(dpgeo.UsageError, match="not the published file"):
        e2e.load("train", None)
      monkeypatch.setitem(
        e2e._SHA256, "train", hashlib.sha256(E2E_FILE.encode()).hexdigest()
      )
      assert e2e.load("train", None) == E2E_PAIRS
    finally:
      server.shutdown()
  assert e2e.load("train", None) == E2E_PAIRS
