"""What an audit found, in words, as JSON and as a figure."""

import dataclasses
import math
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure

from dpgeo.privacy.report import json_number, round_up

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Audit:
  """An attack's outcome. It can refute a claim, but never prove one.

  Attributes:
    lower_bound: at `confidence`, the true ε at `delta` is at least this.
    epsilon: the ε that the accountant claims.
    scores_in: the attack's score for each canary that was trained on.
    scores_out: its score for each that was not.
  """

  lower_bound: float
  confidence: float
  epsilon: float
  delta: float
  scores_in: Float[np.ndarray, " included"] = dataclasses.field(repr=False)
  scores_out: Float[np.ndarray, " excluded"] = dataclasses.field(repr=False)

  @property
  def refutes(self) -> bool:
    """Whether the attack did better than the claimed ε allows."""
    return self.lower_bound > self.epsilon

  def __str__(self) -> str:
    return (
      f"ε ≥ {math.floor(100 * self.lower_bound) / 100:.2f} at "
      f"{100 * self.confidence:g}% confidence, which "
      f"{'REFUTES' if self.refutes else 'is within'} the claimed ε = "
      f"{round_up(self.epsilon)} (δ = {self.delta:g})"
    )

  def to_json(self) -> dict[str, Any]:
    """All but the scores."""
    return {
      "format_version": FORMAT_VERSION,
      "lower_bound": self.lower_bound,
      "confidence": self.confidence,
      "epsilon": json_number(self.epsilon),
      "delta": self.delta,
      "refutes": self.refutes,
      "included": len(self.scores_in),
      "excluded": len(self.scores_out),
    }

  def draw(self) -> Figure:
    """The two sets of scores, and the attack's hits against what ε allows."""
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    figure.suptitle(str(self), fontsize="medium")
    left, right = figure.subplots(1, 2)
    both = np.concatenate([self.scores_in, self.scores_out])
    bins = np.histogram_bin_edges(both, min(80, math.isqrt(len(both)))).tolist()
    left.hist(self.scores_in, bins, histtype="step", label="trained on")
    left.hist(self.scores_out, bins, histtype="step", label="left out")
    left.set(xlabel="the attack's score", ylabel="canaries")

    thresholds = np.sort(self.scores_out)[::-1]
    false = np.arange(1, len(thresholds) + 1) / len(thresholds)
    missed = np.searchsorted(np.sort(self.scores_in), thresholds)
    right.plot(false, 1 - missed / len(self.scores_in), label="the attack")
    for name, epsilon, style in (
      ("the most that the claim allows", self.epsilon, "C3-"),
      ("the same at the lower bound", self.lower_bound, "C2--"),
      ("guessing", 0.0, "k:"),
    ):
      allowed = np.minimum(math.exp(min(epsilon, 50)) * false + self.delta, 1)
      right.plot(false, allowed, style, label=name, linewidth=1)
    right.set(xscale="log", yscale="log")
    right.set(xlabel="false positive rate", ylabel="true positive rate")
    for axes in (left, right):
      axes.grid(alpha=0.3)
      axes.legend(fontsize="small")
    return figure
