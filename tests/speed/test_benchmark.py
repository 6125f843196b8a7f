"""`dpgeo benchmark`, at a size whose figures mean nothing. No test compares times."""

import importlib
import os

import jax
import pytest

from dpgeo.experiments import cli
from dpgeo.speed import jax_routes, measuring, peers
from tests.training.runs import read_json

SIZES = [1, 2, 4, 8, 16, 32]


def benchmark(folder, *flags):
  assert cli.main(["benchmark", "--size=smoke", f"--output={folder}", *flags]) == 0
  return {path.stem: read_json(path)["rows"] for path in folder.glob("*.json")}


@pytest.fixture
def in_this_process(monkeypatch):
  monkeypatch.setattr(measuring, "isolated", measuring._reporting)
  monkeypatch.setattr(jax.config, "update", lambda *_: None)


@pytest.mark.parametrize("start", SIZES)
def test_the_search_finds_the_best_size_that_fits(start):
  def trial(size):
    if size > 8:
      raise measuring.Failed("out of memory")
    return {"seconds": {1: 9, 2: 5, 4: 3, 8: 4}[size]}

  size, best, tried = peers.climb(trial, SIZES, start)
  assert (size, best) == (4, {"seconds": 3})
  assert {2, 4, 8} <= set(tried)


def test_the_search_does_not_miss_a_faster_size_beyond_a_slower_one():
  def trial(size):
    return {"seconds": {1: 4, 2: 15, 4: 14, 8: 17}[size]}

  assert peers.climb(trial, SIZES, 4)[0] == 4
  assert peers.climb(trial, SIZES, 4, also=[1])[:2] == (1, {"seconds": 4})


def test_a_process_that_dies_or_lacks_a_peer_is_a_failure():
  with pytest.raises(measuring.Failed, match="killed"):
    measuring.isolated(os._exit, 1)
  with pytest.raises(measuring.Failed, match=r"no_such_peer is missing.*\[peers\]"):
    measuring._reporting(importlib.import_module, "no_such_peer")


def test_a_route_in_processes_of_its_own(tmp_path, capsys):
  flags = "--only=lora", "--routes=dpgeo", "--lot_size=1"
  (row,) = benchmark(tmp_path, *flags)["lora"]
  assert (row["route"], row["microbatch"]) == ("dpgeo", 1)
  assert min(row["examples/s"], row["compile s"]) > 0
  assert "tiny, rank 2, 1 × 8 tokens" in capsys.readouterr().out
  assert "jax " in (tmp_path / "lora.md").read_text(encoding="utf-8")


def test_a_broken_peer_costs_no_other_row(
  in_this_process, tmp_path, monkeypatch, capsys
):
  monkeypatch.setitem(jax_routes.ROUTES, "jax-privacy", lambda *_: 1 / 0)
  flags = "--only=clipping", "--routes=jax-privacy,jax-non-private", "--lot_size=1"
  broken, sound = benchmark(tmp_path, *flags)["clipping"]
  assert "ZeroDivisionError" in broken["not measured"]
  assert sound["examples/s"] > 0
  assert "Not measured: jax-privacy" in capsys.readouterr().out


def test_the_other_suites(in_this_process, tmp_path):
  only = "--only=muon,prism,noise,run,scaling,decoding,sampling"
  rows = benchmark(tmp_path, only, "--rank=3")
  assert {r["rank"] for r in rows["prism"]} == {3}
  assert read_json(tmp_path / "muon.json")["workload"]["ranks"] == []
  kinds = [(r["generator"], r["bands"]) for r in rows["noise"]]
  assert kinds == [("chacha20", 1), ("threefry2x32", 1), ("chacha20", 8)]
  assert [r["optimizer"] for r in rows["muon"]] == ["dp_adam", "dp_muon", "dp_muon_bc"]
  assert [r["optimizer"] for r in rows["prism"]][1:] == [
    "dp_adamw",
    "prism",
    "prism_muon",
  ]
  assert [r["run"] for r in rows["run"]] == ["cold", "cached"]
  assert [r["later steps"] for r in rows["scaling"]] == [1, 1, 1, 10]
  assert rows["decoding"][0]["prompts"] == 20
  assert rows["sampling"][0]["tokens/s"] > 0


@pytest.mark.parametrize(
  ("flag", "words"),
  [
    ("--only=cliping", "Did you mean 'clipping'"),
    ("--routes=opacus", "opacus-ghost"),
    ("--size=large", "cpu"),
    ("--tokens=1024", "fewer than 1024"),
    ("--lot_size=0", "--lot_size=0"),
    ("--rank=0", "--rank=0"),
  ],
)
def test_bad_flags(flag, words, in_this_process, tmp_path, capsys):
  assert cli.main(["benchmark", f"--output={tmp_path / 'new'}", flag]) == 2
  assert words in capsys.readouterr().err
  assert not (tmp_path / "new").exists()
