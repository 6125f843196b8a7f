"""From a file of tickets to predictions, through the command line."""

import csv
import json
import re

import dp_accounting
import numpy as np
import pytest
from dp_accounting.pld import PLDAccountant

from dpgeo import hardware
from dpgeo.tasks.classification.scores import Scores
from dpgeo.tasks.text import labels
from tests.classification.small import LABELS, TOPICS, tickets, write_csv
from tests.training.runs import contents, copying, read_json
from tests.training.test_finetune import dpgeo

ROWS = tickets(600)
SECRET = "rare-syndrome"


def train(model, data, *flags, status=0, config="classify", **settings):
  settings = {"model.name": model, "data.train": data} | settings
  if config == "classify":
    small = {"lora.rank": 2, "train.steps": 20, "train.buckets": 1}
    settings = small | {"data.eval_share": 0.2, "train.eval_every": 0} | settings
  overrides = [f"--config.{name}={value}" for name, value in settings.items()]
  return dpgeo("train", f"--config={config}", *overrides, *flags, status=status)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
  return write_csv(tmp_path_factory.mktemp("classify") / "tickets.csv", ROWS)


@pytest.fixture(scope="module")
def run(bert, file):
  folder = file.parent / "run"
  settings = {"data.labels": LABELS, "train.steps": 60, "optimizer.learning_rate": 2e-3}
  out, _ = train(bert, file, f"--workdir={folder}", **settings)
  assert re.search(r"Held-out accuracy: .* \(majority class: 0\.\d+\)", out)
  return folder


def test_it_learns_and_reports(run):
  results, report = (
    read_json(run / "results.json"),
    read_json(run / "release/privacy.json"),
  )
  assert results["eval_accuracy"] > 0.8 > results["majority_accuracy"] > 0.3
  assert results["eval_macro_f1"] > 0.75 > results["majority_macro_f1"]
  assert (report["num_examples"], report["ancestors"]) == (600, [])
  assert 7.99 < report["epsilon"] <= 8
  assert "which the user stated" in " ".join(report["not_covered"])
  assert (run / "confusion.png").read_bytes().startswith(b"\x89PNG")
  assert list(read_json(run / "release/config.json")["label2id"]) == sorted(TOPICS)


def test_it_learns_under_bands_with_selected_labels(bert, file, tmp_path):
  settings = {"privacy.bands": "auto", "privacy.lot_size": 100, "privacy.epsilon": 30}
  train(bert, file, f"--workdir={tmp_path}", **settings, **{"train.steps": 60})
  report = read_json(tmp_path / "release/privacy.json")
  assert report["bands"] > 1 and 29.9 < report["epsilon"] <= 30
  assert "bands" not in report["ancestors"][0]
  results = read_json(tmp_path / "results.json")
  assert results["eval_nll"] < results["eval_nll_before"]
  dpgeo("budget", str(tmp_path))


def test_stated_labels_get_bands_by_default_and_keep_them(
  bert, file, tmp_path, monkeypatch
):
  settings = {"data.labels": LABELS, "privacy.lot_size": 100, "privacy.epsilon": 30}
  train(bert, file, f"--workdir={tmp_path}", **settings)
  report = read_json(tmp_path / "release/privacy.json")
  assert report["bands"] > 1 and 29.9 < report["epsilon"] <= 30
  monkeypatch.setattr(hardware, "capacity", lambda: 1.0)  # No room for any band.
  train(bert, file, f"--workdir={tmp_path}", **settings)
  assert read_json(tmp_path / "release/privacy.json") == report


def test_evaluate_finds_the_same_records_or_refuses(run, file, tmp_path):
  picture = tmp_path / "matrix.png"
  found = json.loads(dpgeo("evaluate", f"--workdir={run}", f"--output={picture}")[0])
  stored = read_json(run / "results.json")
  for name in ("eval_accuracy", "eval_macro_f1", "eval_nll", "majority_accuracy"):
    assert found[name] == pytest.approx(stored[name], abs=1e-3)
  assert picture.exists()
  write_csv(file, ROWS[100:])
  _, error = dpgeo("evaluate", f"--workdir={run}", status=2)
  write_csv(file, ROWS)
  assert "has changed since the run" in error


def test_predict_copies_only_what_was_asked_for(run, tmp_path):
  rows = [(-7, "=refund invoice price", SECRET), (8, "courier parcel late", SECRET)]
  data = write_csv(tmp_path / "new.csv", rows, ("prediction", "body", "note"))
  flags = f"--workdir={run}", f"--data={data}"
  assert "in --columns" in dpgeo("predict", *flags, status=2)[1]
  flags += "--columns=Body", "--keep_columns=prediction"
  dpgeo("predict", *flags, f"--output={(output := tmp_path / 'out.csv')}")
  first, second = csv.DictReader(output.read_text().splitlines())
  assert SECRET not in output.read_text()
  assert (first["body"], first["prediction"]) == ("'=refund invoice price", "-7")
  assert (first["prediction_"], second["prediction_"]) == ("billing", "shipping")

  one = json.loads(dpgeo("predict", f"--workdir={run}", f"--text={rows[1][1]}")[0])
  assert sum(one["probabilities"].values()) == pytest.approx(1)
  assert one["probability"] == pytest.approx(float(second["P(shipping)"]))
  assert "exists" in dpgeo("predict", *flags, f"--output={output}", status=2)[1]


def test_each_command_points_to_the_right_one(run, bert, tiny_gpt2, file):
  for arguments, words in [
    (("generate", f"--workdir={run}", "--prompt=a"), "dpgeo predict"),
    (("generate", f"--model={bert}", "--prompt=a"), "--config=classify"),
    (("predict", f"--model={tiny_gpt2}", "--text=a"), "dpgeo generate"),
    (("predict", f"--workdir={run}", "--text=a", "--text_pair=b"), "single texts"),
    (("evaluate", f"--workdir={run}", "--beams=2"), "Leave out --beams"),
  ]:
    assert words in dpgeo(*arguments, status=2)[1]
  _, error = train(bert, file, "--dry_run", config="finetune", status=2)
  assert re.search("'label' is not used.*--config=classify", error)
  _, error = train(
    tiny_gpt2, file, "--dry_run", config="finetune", status=2, **{"data.labels": LABELS}
  )
  assert "data.labels is set, but it is for --config=classify" in error


def test_a_run_from_a_release_keeps_its_head_and_adds_its_epsilon(run, file, tmp_path):
  settings = {"data.labels": LABELS, "train.steps": 1, "lora.rank": 0}
  train(run / "release", file, f"--workdir={tmp_path}", **settings)
  results = read_json(tmp_path / "results.json")
  assert results["eval_accuracy_before"] > 0.8
  assert results["epsilon"] > 11
  layers = (
    read_json(r / "release/config.json")["num_hidden_layers"] for r in (run, tmp_path)
  )
  assert [*layers] == [3, 3]


def test_a_sweep_tunes_a_classifier_and_its_table_has_the_accuracy(
  bert, file, tmp_path
):
  settings = {"model.name": bert, "data.train": file, "data.labels": LABELS}
  settings |= {"train.steps": 2, "train.buckets": 1, "optimizer.learning_rate": 0.01}
  settings["data.eval"] = write_csv(tmp_path / "validation.csv", tickets(50, seed=1))
  flags = [f"--config.{name}={value}" for name, value in settings.items()]
  workdir = f"--workdir={tmp_path / 'sweep'}"
  dpgeo("sweep", "--config=classify", *flags, "--trials=2", workdir)
  trials = [read_json(path) for path in tmp_path.rglob("seed=*/results.json")]
  assert sorted(trial["learning_rate"] for trial in trials) == [0.01, 0.03]
  best = min(trials, key=lambda trial: trial["eval_nll"])
  table, _ = dpgeo("table", workdir)
  assert "Validation accuracy" in table
  assert f"{best['eval_accuracy']:.3f}" in table


def test_selected_labels_of_users_pairs_resume_and_are_inside_epsilon(bert, tmp_path):
  rows = [(f"u{i // 2}", text, "help", label) for i, (text, label) in enumerate(ROWS)]
  rows += [("alone", "my price", "why", SECRET)] * 8
  data = write_csv(tmp_path / "t.csv", rows, ("who", "a", "b", "topic"))
  settings = {"data.user": "who", "data.text": "a,b", "data.label": "topic"}
  settings |= {
    "train.steps": 4,
    "train.checkpoint_every": 2,
    "optimizer.name": "prism_muon",
  }
  whole, broken = tmp_path / "whole", tmp_path / "broken"
  with copying(whole, broken, after=2):
    _, said = train(bert, data, f"--workdir={whole}", **settings)
  assert "3 labels were selected" in said
  assert "descends" not in said
  assert (
    "Resuming after step 2" in train(bert, data, f"--workdir={broken}", **settings)[1]
  )
  assert contents(broken / "release") == contents(whole / "release")
  assert not any(
    SECRET.encode() in x for x in [said.encode(), *contents(whole).values()]
  )

  report = read_json(whole / "release/privacy.json")
  (selection,), accountant = report["ancestors"], PLDAccountant()
  accountant.compose(dp_accounting.GaussianDpEvent(selection["noise_multiplier"]))
  before = accountant.get_epsilon(report["delta"] - selection["threshold_delta"])
  noise = dp_accounting.GaussianDpEvent(report["noise_multiplier"])
  rate = report["lot_size"] / report["num_examples"]
  accountant.compose(dp_accounting.PoissonSampledDpEvent(rate, noise), 4)
  found = accountant.get_epsilon(report["delta"] - selection["threshold_delta"])
  assert report["run_epsilon"] < 7.8 < found <= report["epsilon"] + 1e-5 <= 8 + 1e-5
  assert (report["privacy_unit"], report["num_examples"]) == ("person", 301)
  first = json.loads((whole / "metrics.jsonl").read_text().splitlines()[0])
  assert first["epsilon"] == pytest.approx(before, rel=1e-2)
  total = json.loads(dpgeo("budget", whole, "--json")[0])
  assert total["epsilon"] == pytest.approx(report["epsilon"])
  assert "too small" in dpgeo("budget", whole, "--delta=1e-9", status=2)[1]
  assert "for 1 run(s)" in dpgeo("budget", whole)[0]
  answer = dpgeo("predict", f"--workdir={whole}", "--text=late", "--text_pair=why")[0]
  assert list(json.loads(answer)["probabilities"]) == sorted(TOPICS)


@pytest.mark.parametrize(
  ("label", "stated", "words"),
  [
    (SECRET, LABELS, "line 602: the label is not in data.labels"),
    ("Billing", LABELS, "line 602: the label differs from 'billing' only in case"),
    ("login", LABELS, "line 602: the label differs from 'log in' only in case"),
    ("Billing", "", "line 602: the label differs only in case or spaces from that at"),
    ("", LABELS, "line 602: the label is empty"),
    ("billing", LABELS + ",Log In", "both 'log in' and 'Log In'"),
    ("billing", "labels.txt", "neither a file nor a list"),
  ],
)
def test_a_wrong_label_is_refused_without_being_shown(
  label, stated, words, bert, tmp_path
):
  data = write_csv(tmp_path / "t.csv", [*ROWS, ("my price", label)])
  settings = {"data.labels": stated, "privacy.epsilon": "inf"}
  _, error = train(bert, data, f"--workdir={tmp_path / 'run'}", status=2, **settings)
  assert words in error
  assert SECRET not in error
  assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
  ("stated", "words"),
  [
    ("", "line 42: the label differs only in case or spaces from that at 2."),
    (LABELS, "line 22: the label is not in data.labels, like that of 20 other"),
  ],
)
def test_a_message_on_labels_is_the_same_under_any_split(stated, words, bert, tmp_path):
  rows = [("price", "billing")] * 20 + [("why", "other")] * 20 + [("price", "Billing")]
  data = write_csv(tmp_path / "t.csv", rows)
  settings = {"data.labels": stated, "data.eval_share": 0.5}
  for _ in range(8):
    assert words in train(bert, data, "--dry_run", status=2, **settings)[1]


def test_a_column_of_unique_labels_gives_none_away_even_after_a_restart(bert, tmp_path):
  data = write_csv(
    tmp_path / "t.csv", [(t, f"{SECRET}{i}") for i, (t, _) in enumerate(ROWS)]
  )
  for words in ("found 0 labels", "another would spend privacy again"):
    assert words in train(bert, data, f"--workdir={tmp_path / 'run'}", status=2)[1]


@pytest.mark.parametrize(
  ("name", "content"),
  [
    ("l.txt", "\ufeffcafé \r\n\r\n1\r\n".encode()),
    ("l.txt", "cafe\u0301, 1.0".encode("utf-16")),
    ("l.json", b'["caf\\u00e9", 1]'),
  ],
)
def test_a_file_of_labels_reads_as_people_save_it(name, content, tmp_path):
  (tmp_path / name).write_bytes(content)
  assert labels.stated(str(tmp_path / name), "") == ("café", "1")
  assert labels.stated("10,b,2,a", "") == ("a", "b", "2", "10")


def test_the_dry_run_warns_of_a_small_class(bert, tmp_path):
  data = write_csv(tmp_path / "t.csv", [*ROWS, *[("why", "other")] * 2])
  out, said = train(bert, data, "--dry_run", **{"data.labels": LABELS + ",other"})
  assert "These are too small: 'other'. Merge" in said
  assert re.search(r'"\[CLS\] [a-z ]+ \[SEP\]" → "', out)
  assert re.search(r"Time on this machine, in float32: about \d+ s", out)


def test_the_scores_are_those_worked_out_by_hand():
  answers, truth = np.array([0, 0, 1, 1, 1, 0]), np.array([0, 0, 0, 1, 1, -1])
  scores = Scores(np.log(np.array([[0.8, 0.2], [0.2, 0.8]]))[answers], truth)
  nll = -(4 * np.log(0.8) + np.log(0.2)) / 5
  f1 = (2 / 3 + 4 / 5 + 0) / 3
  assert scores.figures() == pytest.approx(
    {"accuracy": 4 / 6, "macro_f1": f1, "nll": nll}
  )
  assert scores.majority() == pytest.approx(
    {"majority_accuracy": 3 / 6, "majority_macro_f1": (2 / 3) / 3}
  )
  assert scores.confusion([r"$\frac{$", "病"]).startswith(b"\x89PNG")
