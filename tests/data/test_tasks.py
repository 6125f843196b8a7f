import functools
import hashlib
import http.server
import threading

import pytest

import dpgeo
from dpgeo.data import clinic, e2e
from dpgeo.data.tasks import DataSettings

E2E_FILE = 'mr,ref\n"name[The Mill], customer rating[5 out of 5]",It is good.\n'
E2E_PAIRS = [("name : The Mill | customer rating : 5 out of 5", "It is good.")]


def test_the_clinic_is_repeatable_labelled_and_holds_out_new_records():
  label, train, held_out, _ = DataSettings(task="clinic").load(0, None)
  assert "synthetic" in label
  assert train == clinic.load("train")
  assert len({prompt for prompt, _ in train.rows + held_out.rows}) == 10_000 + 64


def test_a_user_s_file_replaces_both_splits(tmp_path):
  path = tmp_path / "mine.csv"
  path.write_text("Completion,id,Prompt\nb,1,a\n")
  label, train, held_out, _ = DataSettings(task="clinic", train=str(path)).load(0, None)
  assert (label, train.rows, held_out.rows) == ("mine.csv", [("a", "b")], [])
  with pytest.raises(dpgeo.UsageError, match="'mr' and 'ref'"):
    DataSettings(task="e2e", train=str(path)).load(0, None)


def test_a_second_file_replaces_the_split(tmp_path):
  (tmp_path / "a.csv").write_text("text\n" + "\n".join("abcdefgh"))
  (tmp_path / "b.json").write_text('[{"text": "z"}]')
  files = {"train": str(tmp_path / "a.csv"), "eval": str(tmp_path / "b.json")}
  _, train, held_out, share = DataSettings(eval_share=0.5, **files).load(0, None)
  assert (len(train), held_out.rows, share) == (8, [("z",)], 0)


def test_a_person_column_is_never_ignored():
  with pytest.raises(dpgeo.UsageError, match="no people"):
    DataSettings(task="clinic", person="id").load(0, None)


def test_the_real_e2e_files(data_dir):
  _, train, held_out, _ = DataSettings(task="e2e").load(0, data_dir)
  assert (len(train), len(held_out)) == (42_061, 4_672)
  first = "name : Alimentum | area : city centre | familyFriendly : no"
  assert held_out.rows[0][0] == first
  assert not any("[" in prompt for prompt, _ in train.rows)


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
      assert e2e.load("train", None).rows == E2E_PAIRS
    finally:
      server.shutdown()
  assert e2e.load("train", None).rows == E2E_PAIRS
