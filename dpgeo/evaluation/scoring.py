"""Scores a model on a benchmark's test split, by the papers' protocols."""

import dataclasses
import statistics
from collections.abc import Callable
from typing import Any

from dpgeo.data import benchmarks
from dpgeo.data.benchmarks import glue, sources
from dpgeo.data.examples import Examples
from dpgeo.evaluation import metrics
from dpgeo.evaluation.metrics import Score
from dpgeo.evaluation.nll import held_out_nll
from dpgeo.evaluation.text_model import TextModel
from dpgeo.models.decoding import Decoding
from dpgeo.terminal import counting

_DECODING = {
  "e2e": Decoding(beams=5, max_new_tokens=100),
  "dart": Decoding(beams=5, max_new_tokens=100),
  "glue8": Decoding(max_new_tokens=8),
  "math": Decoding(beams=4, max_new_tokens=256),
}
_GLUE_MEASURES = {
  "CoLA": "matthews",
  "MRPC": "accuracy and F1",
  "QQP": "accuracy and F1",
}


@dataclasses.dataclass
class Scorer:
  """One model on one benchmark.

  Attributes:
    task: the benchmark's name.
    max_length: to which records are cut for the NLL.
    max_records: the most to take of each test set, evenly spaced.
    generate: if false, only what needs no decoding is scored.
    max_new_tokens: in place of the paper's.
    written: gains each prompt with the model's text.
  """

  model: TextModel
  task: str
  max_length: int | None
  max_records: int | None
  generate: bool
  max_new_tokens: int | None
  batch_size: int
  written: list[dict[str, Any]] = dataclasses.field(default_factory=list)

  def scores(self, data_dir: sources.DataDir) -> dict[str, Score]:
    """The scores, under the names of a table's columns."""
    tests = benchmarks.tests(self.task, data_dir)
    if self.task in ("e2e", "dart"):
      return self._descriptions(*tests.values())
    if not self.generate:
      return {}
    return self._glue(tests) if self.task == "glue8" else self._math(tests)

  def _descriptions(self, test: Examples) -> dict[str, Score]:
    sample = test.spread(self.max_records)
    corpus = self.model.corpus(sample, self.max_length, "completion", "test")
    with counting("records scored", len(corpus)) as bar:
      model = self.model.pretrained.model
      nll = held_out_nll(model, corpus, self.batch_size, bar.update)
    scores = {
      "NLL": Score(
        nll,
        "Nats per token of the reference and its end, without prompt or padding, in "
        f"records cut to {corpus.max_length} tokens. "
        + _extent(sample, test, "records"),
      )
    }
    if not self.generate:
      return scores
    references: dict[str, list[str]] = {}
    for source, reference in test.rows:
      references.setdefault(source, []).append(reference)
    inputs = sources.examples(test.source, test.template, [(s, "") for s in references])
    asked, texts, how = self._complete(inputs)
    own = [references[source] for source, _ in asked.rows]
    rouge = metrics.caption_rouge_l if self.task == "e2e" else metrics.rouge_l
    for name, metric in (("BLEU", metrics.bleu), ("ROUGE-L", rouge)):
      scores[name] = _with(metric(texts, own), how)
    return scores

  def _glue(self, tests: dict[str, Examples]) -> dict[str, Score]:
    scores = {}
    for name, task in glue.TASKS.items():
      measure = _GLUE_MEASURES.get(name, "accuracy")

      def metric(
        texts: list[str], truth: list[str], task: glue.Task = task, by: str = measure
      ) -> Score:
        if not task.labels:
          return metrics.correlation(texts, truth)
        return metrics.classification(texts, truth, task.labels, by)

      parts = {t: self._answers(tests[t], metric) for t in tests if t.startswith(name)}
      scores[name] = parts[name] if name in parts else _mean(parts, explained=True)
    return scores | {"GLUE8": _mean(scores)}

  def _math(self, tests: dict[str, Examples]) -> dict[str, Score]:
    scores = {
      name: self._answers(
        test,
        metrics.choice_accuracy if name == "AQuA" else metrics.last_number_accuracy,
      )
      for name, test in tests.items()
    }
    return scores | {"Math": _mean(scores)}

  def _answers(
    self, test: Examples, metric: Callable[[list[str], list[str]], Score]
  ) -> Score:
    asked, texts, how = self._complete(test)
    return _with(metric(texts, [row[-1] for row in asked.rows]), how)

  def _complete(self, test: Examples) -> tuple[Examples, list[str], str]:
    """The examples that were asked, the model's texts, and the protocol."""
    d, asked = _DECODING[self.task], test.spread(self.max_records)
    d = dataclasses.replace(d, max_new_tokens=self.max_new_tokens or d.max_new_tokens)
    texts = self.model.complete(asked, d, None, self.batch_size)
    self.written += [
      dict(zip(test.template.inputs, row, strict=False))
      | {"test": test.source, "generated": text}
      for row, text in zip(asked.rows, texts, strict=True)
    ]
    search = f"Beam {d.beams}" if d.beams > 1 else "Greedy"
    how = f"{search}, up to {d.max_new_tokens} tokens. {_extent(asked, test, 'inputs')}"
    return asked, texts, how


def _with(score: Score, how: str) -> Score:
  return score._replace(protocol=f"{score.protocol} {how}")


def _mean(scores: dict[str, Score], *, explained: bool = False) -> Score:
  details = [f"{name}: {s.protocol}" for name, s in scores.items()] * explained
  protocol = " ".join([f"The mean of {', '.join(scores)}.", *details])
  return Score(statistics.fmean(s.value for s in scores.values()), protocol)


def _extent(sample: Examples, whole: Examples, noun: str) -> str:
  if len(sample) == len(whole):
    return f"All {len(whole):,} {noun}."
  return f"{len(sample):,} of {len(whole):,} {noun}, evenly spaced."
