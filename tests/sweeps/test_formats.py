"""Labels stay text in every format."""

import csv
import io

from dpgeo.sweeps import formats
from dpgeo.sweeps.layout import Entry, Table
from dpgeo.sweeps.summary import Spread

LABELS = ["=SUM(A1)", "a|b\n<i>*c*", r"[2]\input{x}_50%&"]
TABLE = Table(
  "ε & co",
  {
    "Method": [Entry(label) for label in LABELS],
    "Score": [Entry("-0.5 ± 0.1", Spread(-0.54321, 0.1)), Entry("1", 1.0), Entry("")],
  },
  ["A note."],
)


def test_markdown():
  assert formats.markdown(TABLE).splitlines()[2:7] == [
    "| Method | Score |",
    "|---|---|",
    "| =SUM(A1) | -0.5 ± 0.1 |",
    r"| a\|b \<i\>\*c\* | 1 |",
    r"| \[2\]\\input{x}\_50%\& |  |",
  ]


def test_csv():
  assert list(csv.reader(io.StringIO(formats.comma_separated(TABLE)))) == [
    ["Method", "Score", "Score, sd"],
    ["'=SUM(A1)", "-0.54321", "0.1"],
    [LABELS[1], "1.0", ""],
    [LABELS[2], "", ""],
  ]


def test_latex():
  text = formats.latex(TABLE)
  assert text.isascii()
  assert r"\caption{$\varepsilon$ \& co}" in text
  assert r"{[}2{]}\textbackslash{}input\{x\}\_50\%\& &  \\" in text.splitlines()
