"""The guide's table follows from the predictions and reports in the repository."""

import csv
import lzma
from pathlib import Path

import pytest
from sklearn import metrics

from dpgeo.privacy.composition import recheck
from tests.training.runs import read_json

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "benchmarks" / "results" / "banking77"


@pytest.fixture(params=[1, 3, 8])
def stored(request):
  return request.param, RESULTS / f"epsilon={request.param}"


def test_the_scores_follow_from_the_predictions(stored, data_dir):
  _, folder = stored
  with lzma.open(data_dir / "banking77" / "test.csv.xz", "rt", newline="") as file:
    truth = [row["category"] for row in csv.DictReader(file)]
  answers = (folder / "predictions.txt").read_text().splitlines()
  scores = read_json(folder / "results.json")["test"]
  assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(truth, answers))
  assert scores["macro_f1"] == pytest.approx(
    metrics.f1_score(truth, answers, average="macro")
  )


def test_the_guide_shows_the_scores_at_their_epsilon(stored):
  epsilon, folder = stored
  assert recheck(read_json(folder / "privacy.json")).epsilon() <= epsilon + 1e-3
  accuracy, macro_f1, nll = read_json(folder / "results.json")["test"].values()
  row = f"| {epsilon} | {100 * accuracy:.1f} | {100 * macro_f1:.1f} | {nll:.2f} |"
  assert row in (ROOT / "docs" / "classify.md").read_text(encoding="utf-8")


def test_the_page_on_bands_shows_its_run():
  folder = RESULTS / "privacy.bands=auto,epsilon=8"
  plan = recheck(read_json(folder / "privacy.json"))
  assert plan.epsilon() <= 8 + 1e-3
  accuracy = read_json(folder / "results.json")["test"]["accuracy"]
  page = (ROOT / "docs" / "bands.md").read_text(encoding="utf-8")
  assert f"With {plan.bands} bands" in page and f"of {100 * accuracy:.1f}%" in page
