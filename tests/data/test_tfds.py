"""TFDS's own builders, run on local files with the network shut."""

import json

import pytest

import dpgeo
from dpgeo.data import read_records


@pytest.fixture
def downloads(offline_tfds, monkeypatch):
  """What each download "returns"."""
  answers = []
  monkeypatch.setattr(offline_tfds, "download_and_extract", lambda *_: answers.pop())
  return answers


def test_a_data_set_is_prepared_once_with_text_and_label_names(downloads, tmp_path):
  (folder := tmp_path / "SST-2").mkdir()
  (folder / "train.tsv").write_text("sentence\tlabel\ncafé\t1\n007\t0\n", "utf-8")
  (folder / "dev.tsv").write_text("sentence\tlabel\nfine\t1\n")
  (folder / "test.tsv").write_text("index\tsentence\n0\thidden\n")
  downloads.append(tmp_path)

  def pairs(source):
    return {(r["sentence"], r["label"]) for r in read_records(source)}

  assert pairs("tfds:glue/sst2") == {("café", "positive"), ("007", "negative")}
  assert pairs("tfds:glue/sst2@validation") == {("fine", "positive")}
  assert pairs("tfds:glue/sst2@test") == {("hidden", None)}
  with pytest.raises(dpgeo.UsageError, match=r"sst2@dev did not load.*SPLIT"):
    read_records("tfds:glue/sst2@dev")


def test_a_data_set_that_registers_itself_only_when_imported(downloads, tmp_path):
  path = tmp_path / "gsm8k.jsonl"
  path.write_text(json.dumps({"question": "1+1?", "answer": "Add.\n#### 2"}) + "\n")
  splits = ("train", "test", "train_socratic", "test_socratic")
  downloads.append(dict.fromkeys(splits, path))
  (record,) = read_records("tfds:gsm8k")
  assert (record["question"], record["short_answer"]) == ("1+1?", "2")


def test_an_unknown_name(downloads):
  with pytest.raises(dpgeo.UsageError, match=r"tfds:no_such_set did not load"):
    read_records("tfds:no_such_set")
