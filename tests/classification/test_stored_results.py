"""The guide's table follows from the predictions and reports in the repository."""

import csv
import itertools
import lzma
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics

from dpgeo.optimizers import METHODS
from dpgeo.privacy.composition import recheck
from tests.training.runs import read_json

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "benchmarks" / "results"


def page(name):
  return (ROOT / name).read_text(encoding="utf-8")


def scores_within(epsilon, folder):
  assert recheck(read_json(folder / "privacy.json")).epsilon() <= epsilon + 1e-3
  return read_json(folder / "results.json")["test"]


@pytest.mark.parametrize(
  ("runs", "test", "column", "layout"),
  [
    ("banking77", "banking77/test.csv.xz", "category", {}),
    ("banking77-methods", "banking77/test.csv.xz", "category", {}),
    (
      "sst2",
      "sst2/dev.tsv.xz",
      "label",
      {"delimiter": "\t", "quoting": csv.QUOTE_NONE},
    ),
  ],
)
def test_the_scores_follow_from_the_predictions(runs, test, column, layout, data_dir):
  with lzma.open(data_dir / test, "rt", newline="") as file:
    truth = [row[column] for row in csv.DictReader(file, **layout)]
  paths = list((RESULTS / runs).rglob("predictions.txt"))
  assert paths
  for path in paths:
    answers = path.read_text().splitlines()
    scores = read_json(path.with_name("results.json"))["test"]
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(truth, answers))
    assert scores["macro_f1"] == pytest.approx(
      metrics.f1_score(truth, answers, average="macro")
    )


@pytest.mark.parametrize("epsilon", [1, 3, 8])
def test_the_guide_shows_banking77_s_scores_at_their_epsilon(epsilon):
  folder = RESULTS / "banking77" / f"epsilon={epsilon}"
  accuracy, macro_f1, nll = scores_within(epsilon, folder).values()
  row = f"| {epsilon} | {100 * accuracy:.1f} | {100 * macro_f1:.1f} | {nll:.2f} |"
  assert row in page("docs/classify.md")


def test_the_guide_shows_sst2_after_three_epochs():
  folder = RESULTS / "sst2" / "epsilon=8"
  plan = recheck(read_json(folder / "privacy.json"))
  assert plan.steps * plan.lot_size <= 3 * plan.num_examples
  accuracy = f"{100 * scores_within(8, folder)['accuracy']:.1f}%"
  assert f"accuracy of {accuracy}" in page("docs/classify.md")
  assert f"{accuracy} on SST-2" in page("README.md")


def accuracies(row, epsilon):
  """Of a cell whose three seeds have all ended."""
  runs = RESULTS.glob(f"banking77-methods/{row},epsilon={epsilon}/*/results.json")
  found = [100 * scores_within(epsilon, path.parent)["accuracy"] for path in runs]
  return found if len(found) == 3 else []


def cell(found):
  return f"{np.mean(found):.1f} ± {np.std(found, ddof=1):.1f}"


def table_under(heading, name):
  """The rows of the first table after a heading."""
  blocks = page(name).split(f"# {heading}\n")[1].split("\n\n")
  lines = next(block for block in blocks if block.startswith("|")).splitlines()
  return [[x.strip("` ") for x in line.split("|")[1:-1]] for line in lines[2:]]


def test_the_table_of_optimizers_shows_every_one():
  assert table_under("Classifiers", "docs/choosing.md") == [
    [name, cell(accuracies(name, 1)), cell(accuracies(name, 8))]
    for name in sorted(METHODS)
  ]


def test_the_page_on_bands_shows_the_gain_of_every_stored_cell():
  expected = []
  for epsilon, name in itertools.product((1, 3, 8), sorted(METHODS)):
    if found := accuracies(row := f"{name},bands", epsilon):
      run = RESULTS / "banking77-methods" / f"{row},epsilon={epsilon}" / "seed=0"
      bands = read_json(run / "privacy.json")["bands"]
      gain = np.mean(found) - np.mean(accuracies(name, epsilon))
      expected.append([str(epsilon), name, str(bands), cell(found), f"{gain:+.1f}"])
  assert table_under("A whole classifier", "docs/bands.md") == expected


@pytest.mark.parametrize(
  "changes",
  [
    "privacy.bands=1,",
    "",
    "optimizer.name=dp_sgd,privacy.bands=auto,optimizer.learning_rate=1.5,",
  ],
)
def test_the_page_on_bands_shows_its_runs_under_the_default_plan(changes):
  folder = RESULTS / "banking77" / f"{changes}epsilon=8"
  bands = read_json(folder / "privacy.json").get("bands", 1)
  results, scores = read_json(folder / "results.json"), scores_within(8, folder)
  row = (
    f"| `{results['optimizer']}` | {bands} | {results['learning_rate']:g} "
    f"| {100 * scores['accuracy']:.1f} |"
  )
  assert row in page("docs/bands.md")
