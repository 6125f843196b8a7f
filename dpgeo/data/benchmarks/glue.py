"""GLUE8: eight tasks of GLUE (Wang et al., 2019), written as instructions.

GLUE withholds its test labels, so its development sets are what tables report.
Validation records are therefore taken from the training files, beside the mixture.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from dpgeo import checks
from dpgeo.data import records
from dpgeo.data.benchmarks import sources
from dpgeo.data.examples import Examples, Row, Splits
from dpgeo.data.formats import streams
from dpgeo.data.formats.record import MAX_CHARACTERS, BadRecord, column_key
from dpgeo.data.templates import INSTRUCTION

TRAINING_EACH, VALIDATION_EACH = 1250, 125


class Task(NamedTuple):
  """One task.

  Attributes:
    question: what the model is asked.
    inputs: for each text, its name in the prompt, in GLUE's files and in TFDS.
    label_column: in GLUE's files.
    labels: the answers, in the order of their numbers. None are given for a score.
  """

  question: str
  inputs: tuple[tuple[str, str, str], ...]
  label_column: str
  labels: tuple[str, ...]


_SENTENCE = (("Sentence", "sentence", "sentence"),)
_ENTAILS = ("entailment", "not_entailment")
TASKS = {
  "CoLA": Task(
    "Is this sentence grammatical English?",
    _SENTENCE,
    "label",
    ("unacceptable", "acceptable"),
  ),
  "SST-2": Task(
    "How does this reviewer feel about the film?",
    _SENTENCE,
    "label",
    ("negative", "positive"),
  ),
  "MRPC": Task(
    "Do these two sentences mean the same?",
    (("First", "#1 string", "sentence1"), ("Second", "#2 string", "sentence2")),
    "quality",
    ("not_equivalent", "equivalent"),
  ),
  "STS-B": Task(
    "How close in meaning are these two sentences?",
    (("First", "sentence1", "sentence1"), ("Second", "sentence2", "sentence2")),
    "score",
    (),
  ),
  "QQP": Task(
    "Do these two questions ask the same?",
    (("First", "question1", "question1"), ("Second", "question2", "question2")),
    "is_duplicate",
    ("not_duplicate", "duplicate"),
  ),
  "MNLI": Task(
    "How does the premise bear on the hypothesis?",
    (("Premise", "sentence1", "premise"), ("Hypothesis", "sentence2", "hypothesis")),
    "gold_label",
    ("entailment", "neutral", "contradiction"),
  ),
  "QNLI": Task(
    "Does the sentence answer the question?",
    (("Question", "question", "question"), *_SENTENCE),
    "label",
    _ENTAILS,
  ),
  "RTE": Task(
    "Does the hypothesis follow from the premise?",
    (("Premise", "sentence1", "sentence1"), ("Hypothesis", "sentence2", "sentence2")),
    "label",
    _ENTAILS,
  ),
}
_COLA_HEADER = "source\tlabel\tmark\tsentence"  # Its files have none.


def load(data_dir: sources.DataDir) -> Splits:
  """The mixture, and validation records that share no input with it."""
  train, validation, needed = [], [], TRAINING_EACH + VALIDATION_EACH
  for name, task in TASKS.items():
    rows = list({row[1]: row for row in _read(name, "train", data_dir)}.values())
    if len(rows) < needed:
      raise checks.UsageError(
        f"{name} has {len(rows):,} distinct training records, and GLUE8 takes "
        f"{needed:,}. Use GLUE's whole train.tsv."
      )
    if not task.labels:
      rows = [(*row[:2], f"{float(row[2]):.1f}") for row in rows]
    train += rows[:TRAINING_EACH]
    validation += rows[TRAINING_EACH:needed]
  mixture, held_out = (
    sources.examples("GLUE8", INSTRUCTION, sources.shuffled(rows))
    for rows in (train, validation)
  )
  return Splits("GLUE8", mixture, held_out)


def tests(data_dir: sources.DataDir) -> dict[str, Examples]:
  """Each task's development set. MNLI has two, as "MNLI matched" and so on."""
  found = {}
  for name in TASKS:
    for kind in ("matched", "mismatched") if name == "MNLI" else ("",):
      rows, title = _read(name, f"dev_{kind}".strip("_"), data_dir), f"{name} {kind}"
      found[title.strip()] = sources.examples(title.strip(), INSTRUCTION, rows)
  return found


def _read(name: str, split: str, data_dir: sources.DataDir) -> list[Row]:
  task = TASKS[name]
  if data_dir:
    found = _from_file(sources.locate(data_dir, f"glue/{name}/{split}.tsv"), name)
  else:
    found = _from_tfds(name, split)
  *others, last = task.labels or ["a number from 0 (unrelated) to 5 (the same)"]
  options = f"{', '.join(others)} or {last}" if others else last
  instruction = f"{task.question} Reply with {options}."
  shown = [caption for caption, *_ in task.inputs]
  return sources.shuffled(
    (
      instruction,
      "\n".join(f"{c}: {t.strip()}" for c, t in zip(shown, texts, strict=True)),
      label,
    )
    for *texts, label in found
  )


def _from_tfds(name: str, split: str) -> Iterator[Row]:
  config, task = name.lower().replace("-", ""), TASKS[name]
  for record in sources.download(f"glue/{config}@{split.replace('dev', 'validation')}"):
    texts = [record[feature] for *_, feature in task.inputs]
    yield *texts, _label(str(record["label"]), task)


def _from_file(path: Path, name: str) -> Iterator[Row]:
  """GLUE's tables have no quoting: a quotation mark is text."""
  task, short = TASKS[name], []
  columns = [*(column for _, column, _ in task.inputs), task.label_column]
  with records.naming(path):
    lines = enumerate(streams.lines(path, "", MAX_CHARACTERS), 1)
    first = _COLA_HEADER if name == "CoLA" else next(lines, (1, ""))[1]
    header = [column_key(cell) for cell in first.split("\t")]
    if missing := [column for column in columns if column not in header]:
      raise BadRecord(1, f"there is no column {missing[0]!r}. Use GLUE's own file.")
    places = [header.index(column) for column in columns]
    for number, line in lines:
      cells = line.rstrip("\n").split("\t")
      if len(cells) <= max(places):  # As in GLUE's own QQP. TFDS skips them too.
        short += [number] * bool(line.strip())
        continue
      *texts, label = (cells[place] for place in places)
      try:
        yield *texts, _label(label.strip(), task)
      except ValueError:
        raise BadRecord(
          number, f"this is not a label of {name}. Use GLUE's own file."
        ) from None
  if short:
    checks.notify(
      f"{path}: {len(short):,} rows lack columns and were skipped, the first at line "
      f"{short[0]}."
    )


def _label(text: str, task: Task) -> str:
  if task.labels:
    numbers = [str(i) for i in range(len(task.labels))]
    return text if text in task.labels else task.labels[numbers.index(text)]
  if not 0 <= float(text) <= 5:
    raise ValueError
  return f"{float(text):.3f}"  # TFDS holds a float32.
