"""Training a generator: its columns, its labels' shares, and its one ε."""

import collections
import json

import dp_accounting
import numpy as np
import pytest
from dp_accounting.pld import PLDAccountant

from dpgeo import UsageError, training
from dpgeo.configs import synthesize as config_file
from dpgeo.privacy import ancestry
from dpgeo.settings.config import assign, read
from dpgeo.tasks.synthesis.job import Job
from tests.classification.small import write_csv
from tests.synthesis.notes import (
  HEADER,
  LABELS,
  SMALL,
  notes,
  read_csv,
  synthesize,
  train,
)
from tests.training.runs import contents, copying, read_json
from tests.training.test_finetune import dpgeo

STATED = {"data.labels": LABELS}


def prepared(model, path, secret=1, **settings):
  config, quick = config_file.get_config(), {"privacy.accountant": "rdp"}
  own = {"model.name": str(model), "data.train": str(path), "data.eval_share": 0.0}
  for name, value in (SMALL | quick | own | settings).items():
    assign(config, name, value)
  return Job.prepare(read(config), secret)


def test_the_stated_epsilon_is_that_of_the_histogram_and_the_training(run):
  report = read_json(run / "release/privacy.json")
  (counting,) = report["ancestors"]
  step = dp_accounting.GaussianDpEvent(report["noise_multiplier"])
  accountant = PLDAccountant()
  accountant.compose(dp_accounting.PoissonSampledDpEvent(200 / 2000, step), 80)
  assert accountant.get_epsilon(report["delta"]) < 7.95
  accountant.compose(dp_accounting.GaussianDpEvent(counting["noise_multiplier"]))
  assert accountant.get_epsilon(report["delta"]) == pytest.approx(8, abs=0.01)
  assert 7.99 < report["epsilon"] <= 8


def test_budget_rechecks_the_histogram(run, tmp_path):
  assert "histogram" in dpgeo("budget", run)[0]
  report = read_json(run / "release/privacy.json")
  report["ancestors"][0]["noise_multiplier"] /= 3
  (path := tmp_path / "privacy.json").write_text(json.dumps(report))
  assert "fails its check" in dpgeo("budget", path, status=2)[1]


def test_the_shares_have_the_noise_that_is_accounted_for(tiny_gpt2, tmp_path):
  labels = [f"x{i:03}" for i in range(300)]
  path = write_csv(tmp_path / "a.csv", [("rest", x) for x in labels] * 30)
  job = prepared(tiny_gpt2, path, **{"data.labels": ",".join(labels)})
  assert job.counts.tolist() == [30] * 300
  (entry,) = job.training.earlier
  spread = np.std(job.mix.shares) * 9000
  assert spread == pytest.approx(entry.plan.noise_multiplier, rel=0.15)


def test_a_user_has_one_vote_however_many_records(tiny_gpt2, tmp_path):
  rows = [(x, f"p{i // 2}", *rest) for i, (x, _, *rest) in enumerate(notes(200))]
  busy = [("skin", "busy", "rash", "A"), ("other", "busy", "rest", "A")] * 300
  settings = STATED | {"data.person": "id", "data.max_records_per_person": 8}
  without, within = (
    prepared(tiny_gpt2, write_csv(tmp_path / "a.csv", own, HEADER), **settings)
    for own in (rows, rows + busy)
  )
  change = within.counts - without.counts
  assert (without.counts.sum(), change.sum(), change.min()) == (100, 1, 0)
  assert within.training.earlier[0].unit == "person"


def test_several_columns_are_selected_together(tiny_gpt2, tmp_path):
  rows = [*notes(2000), ("skin", "q", "rash", "rare-ward")]
  path, run = write_csv(tmp_path / "a.csv", rows, HEADER), tmp_path / "run"
  train(tiny_gpt2, path, f"--workdir={run}", **{"data.label": "ward,label"})
  stored = read_json(run / "release/synthesis.json")
  shares = {tuple(group["labels"]): group["share"] for group in stored["groups"]}
  real = collections.Counter((ward, x) for x, _, _, ward in rows[:-1])
  assert shares == pytest.approx({x: n / 2000 for x, n in real.items()}, abs=0.03)
  assert stored["columns"]["order"] == ["Label", "Text", "ward"]
  assert b"rare-ward" not in b"".join(contents(run / "release").values())
  report = read_json(run / "release/privacy.json")
  assert len(report["ancestors"]) == 2 and 7.99 < report["epsilon"] <= 8
  dpgeo("budget", run)


def test_stated_combinations_all_have_a_count(tiny_gpt2, file):
  settings = {"data.label": "label,ward", "data.labels": f"{LABELS};A,B,C"}
  job = prepared(tiny_gpt2, file, **settings)
  assert len(job.mix.groups) == 9 and job.counts[2::3].tolist() == [0, 0, 0]
  assert job.mix.words[0] == ("chest pain", "A")


@pytest.mark.parametrize("label", ["none", ""])
def test_without_labels_all_of_epsilon_trains(label, tiny_gpt2, file, tmp_path):
  if not label:
    file = write_csv(tmp_path / "a.csv", [x[2:3] for x in notes(50)], ["Text"])
  job = prepared(tiny_gpt2, file, **{"data.label": label})
  assert (job.training.earlier, job.mix.columns.order) == ((), ("Text",))


@pytest.mark.parametrize(
  ("settings", "words"),
  [
    ({"data.labels": "skin,other"}, "line"),
    ({"data.label": "label,ward"} | STATED, "semicolons"),
    ({"data.label": "id", "data.person": "id"}, "identifies users"),
    ({"data.label": "text"}, "invalid"),
    ({"data.label": "room"}, "room"),
    ({"data.label": "none"} | STATED, "Leave one of them unset"),
    ({"data.max_length": 8} | STATED, "max_length"),
  ],
)
def test_bad_settings(settings, words, tiny_gpt2, file):
  with pytest.raises(UsageError, match=words):
    prepared(tiny_gpt2, file, **settings)


def test_a_resumed_run_releases_one_histogram(tiny_gpt2, tmp_path, monkeypatch):
  rows, run = notes(300), tmp_path / "run"
  path = write_csv(tmp_path / "a.csv", rows, HEADER)
  jobs, prepare = [], Job.prepare
  monkeypatch.setattr(Job, "prepare", lambda *x: jobs.append(prepare(*x)) or jobs[-1])
  settings = {"train.checkpoint_every": 1, "data.eval_share": 0}
  with monkeypatch.context() as patch:
    patch.setattr(Job, "add_to", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
      train(tiny_gpt2, path, f"--workdir={run}", **settings)
  for count in (9, 300):  # With the second, no two labels could be selected.
    write_csv(path, [("other", *x[1:]) for x in rows[:count]] + rows[count:], HEADER)
    train(tiny_gpt2, path, f"--workdir={run}", **settings, status=2)
  assert not (run / "release").exists()
  write_csv(path, rows, HEADER)
  train(tiny_gpt2, path, f"--workdir={run}", **settings)
  groups = read_json(run / "release/synthesis.json")["groups"]
  assert [group["share"] for group in groups] == jobs[0].mix.shares


def test_a_resumed_run_repeats_the_unbroken_one(tiny_gpt2, file, tmp_path):
  whole, broken = tmp_path / "whole", tmp_path / "broken"
  settings = STATED | {"train.checkpoint_every": 1}
  with copying(whole, broken, after=1):
    train(tiny_gpt2, file, f"--workdir={whole}", **settings)
  _, said = train(tiny_gpt2, file, f"--workdir={broken}", **settings)
  assert "Resuming after step 1" in said and "fresh" not in said
  assert contents(broken / "release") == contents(whole / "release")


def test_a_dry_run_shows_no_share(tiny_gpt2, file):
  out, err = train(tiny_gpt2, file, "--dry_run", **STATED)
  assert "Topic: chest pain" in out + err and "counts with noise" in out + err


def test_adapters_synthesize_alone_and_merged(tiny_gpt2, run, file, tmp_path):
  """The base is a release too, so both histograms and both trainings are in ε."""
  settings = STATED | {"lora.rank": 2, "optimizer.learning_rate": 1e-4}
  train(run / "release", file, f"--workdir={tmp_path / 'run'}", **settings)
  dpgeo("merge", f"--workdir={tmp_path / 'run'}", f"--output={tmp_path / 'merged'}")
  for name in ("run/release", "merged"):
    synthesize(tmp_path / name, 8, tmp_path / f"{name[0]}.csv", "--seed=1")
    stated = read_json(tmp_path / f"{name[0]}.csv.privacy.json")
    assert len(stated["ancestors"]) == 3 and stated["epsilon"] > 8
  assert read_csv(tmp_path / "r.csv") == read_csv(tmp_path / "m.csv")

  own = tmp_path / "run/release"
  (own / "synthesis.json").unlink()  # It is then like any adapter on that base.
  dpgeo("merge", f"--model={own}", f"--output={tmp_path / 'plain'}")
  assert not (tmp_path / "plain/synthesis.json").exists()


def test_another_base_never_lowers_epsilon(tiny_gpt2, run, file, tmp_path):
  settings = STATED | {"lora.rank": 2, "optimizer.learning_rate": 1e-4}
  train(tiny_gpt2, file, f"--workdir={tmp_path / 'run'}", **settings)
  own, base = tmp_path / "run/release", f"--base={run / 'release'}"
  synthesize(own, 4, path := tmp_path / "a.csv", base)
  assert read_json(tmp_path / "a.csv.privacy.json")["epsilon"] > 9
  assert "another base" in synthesize(own, 8, path, status=2)[1]

  merged = tmp_path / "merged"
  dpgeo("merge", f"--model={own}", base, "--base_data=public", f"--output={merged}")
  later = prepared(merged, file, **STATED, **{"privacy.epsilon": 0.5})
  earlier = later.training.guarantee.ancestors
  assert [x.data for x in earlier] == ["public"] * 2 + ["same"] * 3
  assert ancestry.epsilon(later.training.plan, earlier) > 8
  stated = training.synthesize(merged, 4, tmp_path / "b.csv")
  assert "declared public" in " ".join(stated["statement"])


def test_no_json_record_decides_the_columns(tiny_gpt2, tmp_path):
  rows = [{"text": text, "Label": x} for x, _, text, _ in notes(50)]
  lines = map(json.dumps, [{"LABEL": "skin", "Text": "rash"}, *rows])
  (path := tmp_path / "a.jsonl").write_text("\n".join(lines))
  job = prepared(tiny_gpt2, path, **STATED, **{"data.label": "Label"})
  assert job.mix.columns.order == ("text", "Label")


@pytest.mark.parametrize(("epsilon", "comes_out"), [("inf", True), (8, False)])
def test_a_planted_secret(epsilon, comes_out, tiny_gpt2, tmp_path):
  rows = [*notes(60), ("other", "q", "code 7402", "A")]
  path = write_csv(tmp_path / "a.csv", rows, HEADER)
  settings = {"train.steps": 200, "privacy.lot_size": 61, "data.eval_share": 0}
  settings |= {"privacy.epsilon": epsilon, "data.label": "none"}
  train(tiny_gpt2, path, f"--workdir={tmp_path / 'run'}", **settings)
  synthesize(tmp_path / "run/release", 1000, tmp_path / "b.csv", "--temperature=1")
  texts = [row["Text"] for row in read_csv(tmp_path / "b.csv")]
  assert any("7402" in text for text in texts) == comes_out
  stated = read_json(tmp_path / "b.csv.privacy.json")["statement"][0]
  assert ("NO PRIVACY" in stated) == comes_out
