"""A model that knows the answers gets full marks, and one that does not gets none."""

import dataclasses

import pytest

from dpgeo.data.benchmarks import BENCHMARKS
from dpgeo.evaluation.scoring import Scorer
from dpgeo.evaluation.text_model import TextModel


def scores(model, task, data_dir, answer, most=40):
  """`model`'s scores, if it wrote `answer(the last reference)` for each input."""
  tests = BENCHMARKS[task].tests(data_dir).values()
  known = {row[:-1]: row[-1] for test in tests for row in test.rows}
  asked = []

  class Knowing(TextModel):
    def complete(self, examples, settings, key, batch_size):
      asked.append((settings.beams, settings.max_new_tokens))
      return [answer(known[row[:-1]]) for row in examples.rows]

  own = Knowing(*(getattr(model, f.name) for f in dataclasses.fields(model)))
  scorer = Scorer(own, task, 512, most, True, None, 8)
  return scorer.scores(data_dir), set(asked)


@pytest.fixture
def model(long_gpt2):
  return TextModel.load(long_gpt2, "auto", None, ())


@pytest.mark.parametrize("task", ["e2e", "dart"])
def test_descriptions(model, task, data_dir):
  found, decoding = scores(model, task, data_dir, str, 8)
  assert decoding == {(5, 100)}
  assert found["BLEU"].value == pytest.approx(100) == found["ROUGE-L"].value
  assert found["NLL"].value > 5  # The model is random.
  assert "Beam 5, up to 100 tokens. 8 of " in found["BLEU"].protocol
  assert ("MS-COCO" in found["ROUGE-L"].protocol) == (task == "e2e")


@pytest.mark.parametrize(
  ("task", "columns", "expected"), [("glue8", 9, (1, 8)), ("math", 5, (4, 256))]
)
def test_answers(model, task, columns, expected, data_dir):
  found, decoding = scores(model, task, data_dir, str)
  assert decoding == {expected}
  assert [score.value for score in found.values()] == [pytest.approx(1)] * columns
  silent, _ = scores(model, task, data_dir, lambda _: "")
  assert [score.value for score in silent.values()] == [0] * columns
