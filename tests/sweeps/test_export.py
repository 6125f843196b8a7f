"""Cheap trials that are not private, and results that are kept without weights."""

import csv
import io
import math
import shutil
from pathlib import Path

import pytest

import dpgeo
from dpgeo import files, sweeps
from dpgeo.configs import muon_e2e
from dpgeo.data import benchmarks
from dpgeo.evaluation import bootstrap, metrics
from dpgeo.experiments import cli
from dpgeo.privacy.composition import recheck
from dpgeo.settings.changes import changed_settings
from dpgeo.settings.config import flatten
from dpgeo.sweeps import running, tuning
from dpgeo.sweeps.cell import RATE, Cell
from dpgeo.sweeps.manifest import cell_configs
from tests.training.runs import read_json, tiny_config

ROOT = Path(__file__).parent.parent.parent
KEPT = ROOT / "benchmarks" / "results" / "e2e"
SWEEP = sweeps.Sweep(rows=[sweeps.Row({"Method": "Adam"}, {})], trials=2, scale_down=4)


def test_a_search_goes_on_while_its_best_rate_is_at_an_edge(tmp_path):
  def search(best, extra):
    rates = [1.0, 3.0, 9.0, 27.0, 81.0, 240.0, 0.33, 1.7, 5.2]
    cell = Cell("a", tmp_path, {RATE: 1.0, "seed": 0}, [0], 3, extra, 8)
    for rate in rates:
      (run := cell.for_trials.run(rate, 0)).release.mkdir(parents=True, exist_ok=True)
      (run.release / "privacy.json").touch()
      files.write_json(run.config, {"privacy": {"scale_down": 8}})
      nll = math.log(rate / best) ** 2
      files.write_json(run.results, {"format_version": 1, "eval_nll": nll})
    return list(cell.search()[0]), cell.chosen_runs()

  assert search(2.5, extra=5) == ([1, 3, 9], [(2.5, 0)])
  assert search(20, extra=5) == ([1, 3, 9, 27, 81], [(20, 0)])
  assert search(20, extra=1) == ([1, 3, 9, 27], [(27, 0)])
  assert tuning.interpolated({1: 2.0, 3: 1.0, 9: math.inf}) == 3


def test_imitations_choose_the_rate_of_a_private_run_which_is_exported(
  long_gpt2, excerpts, tmp_path, monkeypatch, capsys
):
  settings = {"data.task": "e2e", "data.max_length": 200, "train.steps": 2}
  settings |= {"privacy.lot_size": 8, "train.buckets": 1, "test.max_new_tokens": 3}
  config, kept = tiny_config(long_gpt2, **settings), tmp_path / "kept"
  sweeps.run_sweep(config, SWEEP, tmp_path / "a", data_dir=excerpts, export=kept)

  real = read_json(kept / "adam" / "privacy.json")
  assert recheck(real).epsilon() == pytest.approx(8, abs=0.01)
  trials = sorted(tmp_path.glob("a/*/not-private*/*/*"))
  assert len(trials) == 2
  for trial in trials:
    report = read_json(trial / "release" / "privacy.json")
    assert (report["private"], report["epsilon"]) == (False, "inf")
    assert (report["lot_size"], report["steps"]) == (2, 2)
    assert report["noise_multiplier"] == pytest.approx(real["noise_multiplier"] / 4)
    assert "NO PRIVACY" in read_json(trial / "results.json")["guarantee"]
    assert not (trial / "scores.json").exists()
  for folder in (tmp_path / "a", kept):
    assert cli.main(["budget", str(folder)]) == 0
    assert "NO PRIVACY" in capsys.readouterr().out.splitlines()[-1]
    assert "NOT PRIVATE" in sweeps.write_table(folder)["md"]

  (test,) = benchmarks.tests("e2e", excerpts).values()
  outputs = (kept / "adam" / "outputs.txt").read_text(encoding="utf-8")
  assert outputs.count("\n") == len({source for source, _ in test.rows})
  shutil.copytree(kept / "adam", kept / "best")
  whole, (short,) = (
    list(csv.DictReader(io.StringIO(sweeps.write_table(folder)["csv"])))
    for folder in (tmp_path / "a", kept)
  )
  for column in ("Method", "Accounted ε", "Rate", "NLL", "BLEU", "ROUGE-L, 95%"):
    assert short[column] == whole[0][column] != ""

  (kept / "best" / "privacy.json").write_text('{"format_version": 1}')
  with pytest.raises(dpgeo.UsageError, match=r"damaged.*steps"):
    sweeps.write_table(kept)

  monkeypatch.setattr(
    running, "train_with", lambda *_, **__: pytest.fail("It ran again.")
  )
  sweeps.run_sweep(config, SWEEP, tmp_path / "b", data_dir=excerpts, export=kept)
  assert len(list(tmp_path.glob("b/**/privacy.json"))) == 2
  config.test.max_new_tokens = 9
  with pytest.raises(dpgeo.UsageError, match="other test settings"):
    sweeps.run_sweep(config, SWEEP, tmp_path / "b", data_dir=excerpts, export=kept)
  config.privacy.epsilon = 3.0
  with pytest.raises(dpgeo.UsageError, match=r"privacy\.epsilon was 8"):
    sweeps.run_sweep(config, SWEEP, tmp_path / "c", data_dir=excerpts, export=kept)


@pytest.mark.parametrize("field", ["data.train", "data.eval"])
def test_scores_on_one_s_own_records_are_not_exported(field, tiny_gpt2, tmp_path):
  config = tiny_config(tiny_gpt2, **{"data.task": "e2e", field: "patients.csv"})
  with pytest.raises(dpgeo.UsageError, match="for benchmarks"):
    sweeps.run_sweep(config, sweeps.Sweep(), tmp_path, export=tmp_path / "kept")


def test_no_plan_is_calibrated_without_an_accountant():
  with pytest.raises(dpgeo.UsageError, match="pld"):
    dpgeo.PrivacyPlan.calibrate(
      num_examples=9, lot_size=1, steps=1, epsilon=1, delta=1e-5, accountant="none"
    )


def test_the_kept_results_follow_from_their_outputs(data_dir):
  (test,) = benchmarks.tests("e2e", data_dir).values()
  references = {}
  for source, reference in test.rows:
    references.setdefault(source, []).append(reference)
  paths = sorted(KEPT.glob("*/outputs.txt"))
  assert paths
  for path in paths:
    texts = path.read_text(encoding="utf-8").splitlines()
    stored = read_json(path.with_name("results.json"))["scores"]["BLEU"]
    found = metrics.bleu(texts, list(references.values()))
    assert (len(texts), found.value) == (630, pytest.approx(stored["value"]))
    interval = bootstrap.interval(found.counts.resampled())
    assert interval == pytest.approx(stored["interval"], abs=0.1)
    plan = recheck(read_json(path.with_name("privacy.json")))
    assert (plan.num_examples, plan.delta) == (42_061, 8e-6)
    assert plan.epsilon() <= 8.001


def test_the_kept_runs_and_trials_are_those_of_the_named_sizes():
  rows = {}
  for size in ("distil", "best", "bands"):
    rows |= cell_configs(muon_e2e.get_config(size), muon_e2e.sweep(size))
  paths = sorted(set(KEPT.rglob("config.json")) - {KEPT / "best" / "config.json"})
  assert paths
  for path in paths:
    parts, stored = path.relative_to(KEPT).parts, flatten(read_json(path))
    named = flatten(rows[f"method={parts[0]}"])
    if (KEPT / parts[0] / "trials").exists():
      named[RATE] = stored[RATE]
    if "trials" in parts:
      named["privacy.scale_down"] = muon_e2e.sweep("distil").scale_down
    assert not changed_settings(stored, named), path


def test_the_best_kept_run_is_the_one_with_the_lowest_validation_loss():
  runs = [path.parent for path in KEPT.glob("*/results.json")]
  runs.remove(KEPT / "best")
  lowest = min(runs, key=lambda run: read_json(run / "results.json")["eval_nll"])
  for name in ("config.json", "privacy.json", "results.json", "outputs.txt"):
    assert (KEPT / "best" / name).read_bytes() == (lowest / name).read_bytes()


def test_the_docs_show_the_kept_results():
  page = (ROOT / "docs" / "results.md").read_text(encoding="utf-8")
  table = sweeps.write_table(KEPT)["md"].split("\n\n")[1]
  assert table in page


def figures_shown(page, heading):
  """The cells after "Trained" in a heading's table, by the folder of the row's run."""
  text = (ROOT / "docs" / page).read_text(encoding="utf-8")
  shown = {}
  for line in text.split(heading)[1].split("\n\n")[2].splitlines()[2:]:
    method, _, *figures = line.strip("| ").split(" | ")
    shown[method.replace("`", "").replace(" ", "-").lower()] = figures
  return shown


def test_the_docs_show_the_kept_trials():
  shown = figures_shown("results.md", "### The trials")
  kept = {}
  for folder in KEPT.glob("*/trials"):
    trials = map(read_json, folder.glob("*/results.json"))
    tried = sorted((trial["learning_rate"], trial["eval_nll"]) for trial in trials)
    kept[folder.parent.name] = [
      ", ".join(f"{rate:g}" for rate, _ in tried),
      ", ".join(f"{nll:.3f}" for _, nll in tried),
    ]
  assert kept
  assert shown == kept


def test_the_docs_show_what_bands_change_in_the_kept_results():
  shown = {
    method: [float(figure.replace("−", "-")) for figure in figures]
    for method, figures in figures_shown("bands.md", "### Language models").items()
  }
  kept = {}
  for banded in (trials.parent for trials in KEPT.glob("*-bands/trials")):
    plain = KEPT / banded.name.removesuffix("-bands")
    new, old = (read_json(run / "results.json")["scores"] for run in (banded, plain))
    kept[plain.name] = [
      read_json(banded / "config.json")["privacy"]["bands"],
      round(new["NLL"]["value"] - old["NLL"]["value"], 2),
      round(new["BLEU"]["value"] - old["BLEU"]["value"], 1),
    ]
  assert kept
  assert shown == kept
