"""A measured curve beside its closed form: how it is estimated, stored and drawn."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dpgeo import checks

# Lists, numbers and strings, as JSON holds them.
Data: TypeAlias = dict[str, Any]


class Estimate(NamedTuple):
  """A Monte-Carlo value and its standard error."""

  value: float
  error: float

  def root(self) -> "Estimate":
    """√value, with its error to first order."""
    root = self.value**0.5
    return Estimate(root, self.error / (2 * root))


def mean(samples: Float[np.ndarray, " draws"]) -> Estimate:
  """The mean of independent draws."""
  return Estimate(samples.mean(), samples.std(ddof=1) / len(samples) ** 0.5)


def energy(x: Float[np.ndarray, "*draws m n"]) -> Float[np.ndarray, "*draws"]:
  """‖X‖²_F of each matrix, in float64."""
  return np.sum(np.square(x, dtype=np.float64), axis=(-2, -1))


def curve(
  estimates: Sequence[Estimate], closed_form: Sequence[float] | None = None
) -> Data:
  """One entry for each point of an axis. `closed_form` is None where none is known."""
  return {
    "measured": [float(e.value) for e in estimates],
    "standard_error": [float(e.error) for e in estimates],
    "closed_form": None if closed_form is None else [float(y) for y in closed_form],
  }


def listed(name: str, values: Iterable[Any]) -> list[Any]:
  """The points of an axis, of which there must be some."""
  if not np.iterable(values) or not (found := list(values)):
    raise checks.UsageError(f"{name}={values!r} is invalid. Use a list of numbers.")
  return found


def points(name: str, values: Iterable[float], low: float, high: float) -> list[float]:
  """The points of an axis, within the range that float32 resolves."""
  return [checks.number(name, x, low, high, ends="[]") for x in listed(name, values)]


def new_figure(title: str, rows: int, columns: int) -> tuple[Figure, list[Axes]]:
  """A figure, and its panels row by row."""
  figure = Figure(figsize=(10, 0.9 + 3.1 * rows), layout="constrained")
  figure.suptitle(
    f"{title}\nPoints are measured, ± 2 standard errors. Solid lines are closed forms.",
    fontsize="medium",
  )
  panels = list(figure.subplots(rows, columns, squeeze=False).flat)
  for axes in panels:
    axes.set(xscale="log", yscale="log")
    axes.grid(alpha=0.3)
    axes.minorticks_off()
  return figure, panels


def tick_at(axes: Axes, x: Sequence[float]) -> None:
  """Labels these points of a logarithmic axis, and no others."""
  axes.set_xticks(x, [f"{point:.3g}" for point in x])


def plot(axes: Axes, x: Sequence[float], y: Data, label: str, number: int) -> None:
  """Draws a `curve` in the style of its number, dotted if it has no closed form."""
  color, closed_form = f"C{number}", y["closed_form"]
  if closed_form is not None:
    axes.plot(x, closed_form, color=color, linewidth=1)
  axes.errorbar(
    x,
    y["measured"],
    2 * np.array(y["standard_error"]),
    label=label,
    color=color,
    marker="os^D"[number],
    markersize=5,
    markerfacecolor="none",
    linestyle=":" if closed_form is None else "none",
    linewidth=1,
  )
