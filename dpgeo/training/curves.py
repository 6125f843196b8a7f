"""Draws a run's held-out NLL and spent ε."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator


def draw_curves(path: Path, history: list[dict[str, Any]], guarantee: str) -> None:
  """Writes a PNG with one panel for each."""
  figure = Figure(figsize=(9, 3.4), layout="constrained")
  figure.suptitle(guarantee, fontsize="medium")
  panels = {"eval_nll": "held-out NLL (nats per target token)", "epsilon": "ε spent"}
  for axes, (name, label) in zip(figure.subplots(1, 2), panels.items(), strict=True):
    rows = [row for row in history if isinstance(row.get(name), float)]
    axes.plot([row["step"] for row in rows], [row[name] for row in rows], marker="o")
    axes.set(xlabel="step", ylabel=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
  figure.savefig(path, dpi=120)
