"""Metrics against published values, and against cases worked by hand."""

import collections
import math

import numpy as np
import pytest

from dpgeo.data import read_records
from dpgeo.evaluation import bootstrap, metrics

BINARY = ("not_equivalent", "equivalent")


def test_the_e2e_baseline_gets_its_published_scores(data_dir):
  def read(name):
    return read_records(next((data_dir / "e2e").glob(f"{name}*")))

  references = collections.defaultdict(list)
  for record in read("testset_w_refs"):
    references[record["mr"]].append(record["ref"])
  texts = [record["output"] for record in read("tgen")]
  own = [references[record["mr"]] for record in read("tgen")]
  assert round(metrics.bleu(texts, own).value, 2) == 65.93
  assert round(metrics.caption_rouge_l(texts, own).value, 2) == 68.50


def test_bleu_takes_each_text_s_own_references():
  texts = ["a b c d", "e f g h"]
  score = metrics.bleu(texts, [["x", "y y", "A b c d"], ["e f g h i j k l"]])
  assert score.value == pytest.approx(100 * math.exp(1 - 12 / 8))
  assert "case:lc" in score.protocol


def test_the_two_kinds_of_rouge_l():
  text, references = ["a b c d"], [["a b", "a b c x y z w v"]]
  assert metrics.rouge_l(text, references).value == pytest.approx(100 * 2 / 3)
  expected = 2.44 * 0.75 / (1 + 1.44 * 0.75)  # The best precision is 3/4, and recall 1.
  found = metrics.caption_rouge_l(text, references)
  assert found.value == pytest.approx(100 * expected)
  assert metrics.caption_rouge_l([""], references).value == 0


@pytest.mark.parametrize(
  ("measure", "expected"),
  [
    ("accuracy", 4 / 7),
    ("accuracy and F1", (4 / 7 + 3 / 4) / 2),
    ("matthews", (4 * 7 - (3 * 1 + 4 * 4)) / math.sqrt((49 - 21) * (49 - 25))),
  ],
)
def test_classification(measure, expected):
  # Three true positives, a false one, a true negative, and two without a label.
  texts = ["Equivalent.", "equivalent", "It is equivalent", "", "equivalent", "no idea"]
  truth = ["equivalent"] * 4 + ["not_equivalent"] * 3
  found = metrics.classification([*texts, "not equivalent"], truth, BINARY, measure)
  assert found.value == pytest.approx(expected)


def test_a_label_inside_another_is_not_taken_for_it():
  labels = ("unacceptable", "acceptable")
  score = metrics.classification(["unacceptable"], ["acceptable"], labels, "accuracy")
  assert score.value == 0


@pytest.mark.parametrize("measure", ["accuracy", "matthews", "accuracy and F1"])
def test_a_model_that_gives_no_label_scores_nothing(measure):
  assert metrics.classification(["", "?"], BINARY, BINARY, measure).value == 0


def test_correlation():
  truth = ["0.000", "1.000", "2.000"]
  pearson = 5 / math.sqrt(2 * 14)  # Of (0, 1, 5). Spearman's is 1.
  found = metrics.correlation(["none", "1.0 of 5", "9"], truth)
  assert found.value == pytest.approx((pearson + 1) / 2)
  assert metrics.correlation(["2", "2", "2"], truth).value == 0


@pytest.mark.parametrize(
  ("text", "answer", "right"),
  [
    ("3 + 4 = 7. The answer is 7.", "7.0", True),
    ("7 apples, less 2", "7", False),
    ("It costs $1,250.50.", "1250.5", True),
    ("They are 1,2", "2", True),
    ("x = -15", "-15.0", True),
    ("20-15", "15", True),
    ("1.8333", "1.8333333333333335", True),
    ("1.83", "1.8333333333333335", False),
    ("No idea", "0", False),
  ],
)
def test_the_last_number(text, answer, right):
  assert metrics.last_number_accuracy([text], [answer]).value == right


@pytest.mark.parametrize(
  ("text", "right"),
  [
    ("A train leaves. Not (C). The answer is (B).", True),
    ("The answer is B", True),
    ("B.", True),
    ("Bob has 3.", False),
    ("(B) is wrong, so (A).", False),
  ],
)
def test_the_letter(text, right):
  assert metrics.choice_accuracy([text], ["B"]).value == right


def test_resampled_counts_score_as_the_resampled_texts_do():
  texts = ["the cat sat on a mat", "a dog ran far away", "it is by the river side"]
  references = [
    ["the cat sat on the mat", "a cat sat"],
    ["a dog ran far away today"],
    ["it is near the river", "by the river side it is", "near a river"],
  ]
  drawn = [2, 0, 2, 1]
  for metric in (metrics.bleu, metrics.rouge_l, metrics.caption_rouge_l):
    counts = metric(texts, references).counts
    again = metric([texts[i] for i in drawn], [references[i] for i in drawn])
    assert counts.score(counts.each[drawn].sum(axis=0)) == pytest.approx(again.value)


def test_the_interval_of_a_mean_is_the_normal_one():
  values = np.random.default_rng(0).normal(5, 2, 600)
  half = 1.96 * values.std() / 600**0.5
  found = bootstrap.interval(bootstrap.Counts.mean(list(values)).resampled())
  assert found == pytest.approx(values.mean() + np.array([-half, half]), abs=0.1 * half)
