"""Scores of texts against references. Each comes with the protocol that made it."""

import importlib.metadata
import re
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import sacrebleu
import scipy.stats
import sklearn.metrics
from rouge_score import rouge_scorer, tokenizers

from dpgeo.evaluation.bootstrap import Counts

References = Sequence[Sequence[str]]  # For each text, all of its own.

_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|\.\d+)")
_CHOICE = re.compile(r"\(([A-E])\)|[Aa]nswer(?: is)?:? ([A-E])\b|^\W*([A-E])\W*$")
_TOLERANCE = 1e-3


class Score(NamedTuple):
  """A figure, how it was computed, and if it can be resampled, from what."""

  value: float
  protocol: str
  counts: Counts | None = None


def bleu(texts: Sequence[str], references: References) -> Score:
  """Corpus BLEU-4 out of 100, as the E2E challenge's scorer has it."""
  metric = sacrebleu.BLEU(lowercase=True, tokenize="13a", force=True)
  streams = [
    [own[i] if i < len(own) else None for own in references]
    for i in range(max(map(len, references)))
  ]
  value = metric.corpus_score(texts, streams).score  # type: ignore[arg-type]
  protocol = f"Corpus BLEU, all references (sacreBLEU {metric.get_signature()})."

  def counted(text: str, own: Sequence[str]) -> list[int]:
    one = metric.corpus_score([text], [[reference] for reference in own])
    return [*one.counts, *one.totals, one.sys_len, one.ref_len]

  def score(sums: np.ndarray) -> float:
    n = sums.tolist()
    return metric.compute_bleu(n[:4], n[4:8], n[8], n[9], metric.smooth_method).score

  each = np.array(list(map(counted, texts, references)))
  return Score(value, protocol, Counts(each, score))


def rouge_l(texts: Sequence[str], references: References) -> Score:
  """The usual ROUGE-L out of 100."""
  scorer = rouge_scorer.RougeScorer(["rougeL"])
  each = [
    100 * scorer.score_multi(own, text)["rougeL"].fmeasure
    for text, own in zip(texts, references, strict=True)
  ]
  return Score(
    statistics.fmean(each),
    f"Mean ROUGE-L F1 against the best reference, unstemmed ({_by('rouge-score')}).",
    Counts.mean(each),
  )


def caption_rouge_l(texts: Sequence[str], references: References) -> Score:
  """The ROUGE-L of MS-COCO captions out of 100, which the E2E challenge reports."""
  scorer = rouge_scorer.RougeScorer(["rougeL"], tokenizer=_TreebankWords())

  def one(text: str, own: Sequence[str]) -> float:
    found = [scorer.score(reference, text)["rougeL"] for reference in own]
    p, r = max(s.precision for s in found), max(s.recall for s in found)
    return (1 + 1.2**2) * p * r / (r + 1.2**2 * p) if p and r else 0.0

  each = [100 * value for value in map(one, texts, references)]
  return Score(
    statistics.fmean(each),
    "Mean MS-COCO ROUGE-L: F at β = 1.2 of the best precision and the best recall over "
    f"references, on lower-case Treebank words ({_by('rouge-score')}).",
    Counts.mean(each),
  )


class _TreebankWords(tokenizers.Tokenizer):
  """Words as Stanford's tokenizer splits E2E's texts, less the punctuation."""

  _WORD = re.compile(
    r"n't\b|'(?:s|re|ve|ll|d|m)\b|\w+?(?=n't\b)|can(?=not\b)"
    r"|\d+(?:[.,:]\d+)+|\w+(?:[-/.]\w+)*|[^\w\s.,;:!?'\"`“”‘–—…-]"
  )

  def tokenize(self, text: str) -> list[str]:
    return self._WORD.findall(text.lower().replace("’", "'"))


def classification(
  texts: Sequence[str], truth: Sequence[str], labels: Sequence[str], measure: str
) -> Score:
  """`measure` is "accuracy", "matthews" or "accuracy and F1" (of the last label)."""
  names = (re.escape(label).replace("_", "[_ ]") for label in labels)
  pattern = re.compile("|".join(f"\\b({name})\\b" for name in names), re.IGNORECASE)
  wanted = [labels.index(label) for label in truth]
  found = [(m.lastindex or 0) - 1 if m else -1 for m in map(pattern.search, texts)]
  value = sklearn.metrics.accuracy_score(wanted, found)
  if measure == "matthews":
    alike = len({*wanted, *found}) == 1
    value = 0.0 if alike else sklearn.metrics.matthews_corrcoef(wanted, found)
  elif measure == "accuracy and F1":
    last = {"labels": [len(labels) - 1], "average": "micro", "zero_division": 0}
    value = (value + sklearn.metrics.f1_score(wanted, found, **last)) / 2
  title = {"matthews": "Matthews correlation", "accuracy": "Accuracy"}
  return Score(
    float(value),
    f"{title.get(measure, f'Mean of {measure}')} of the first label in the text, where "
    f"none is a wrong class of its own ({_by('scikit-learn')}).",
  )


def correlation(texts: Sequence[str], truth: Sequence[str]) -> Score:
  """STS-B's score. It is 0 if either side is constant."""
  found = [min(max((_numbers(text) or [0.0])[0], 0), 5) for text in texts]
  wanted, value = [float(score) for score in truth], 0.0
  if len({*found}) > 1 and len({*wanted}) > 1:
    tests = scipy.stats.pearsonr, scipy.stats.spearmanr
    value = statistics.fmean(test(found, wanted).statistic for test in tests)
  return Score(
    value,
    "Mean of Pearson's and Spearman's correlation of the first number in the text, "
    f"clamped to [0, 5], where none is 0 ({_by('scipy')}).",
  )


def last_number_accuracy(texts: Sequence[str], answers: Sequence[str]) -> Score:
  """The share of texts that end on the right number."""
  right = [
    any(abs(x - float(answer)) <= _TOLERANCE for x in _numbers(text)[-1:])
    for text, answer in zip(texts, answers, strict=True)
  ]
  return Score(
    statistics.fmean(right), f"Accuracy of the last number, within {_TOLERANCE:g}."
  )


def choice_accuracy(texts: Sequence[str], answers: Sequence[str]) -> Score:
  """The share of texts that end on the right letter."""
  right = [
    ["".join(groups) for groups in _CHOICE.findall(text)[-1:]] == [answer]
    for text, answer in zip(texts, answers, strict=True)
  ]
  return Score(
    statistics.fmean(right),
    "Accuracy of the last letter that is in brackets, follows 'answer', or is alone.",
  )


def _numbers(text: str) -> list[float]:
  return [float(found.replace(",", "")) for found in _NUMBER.findall(text)]


def _by(package: str) -> str:
  return f"{package} {importlib.metadata.version(package)}"
