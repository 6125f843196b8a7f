"""What a run shows on the terminal."""

import math
import sys

import jax
from tqdm import tqdm

from dpgeo import processes
from dpgeo.privacy.plan import PrivacyPlan
from dpgeo.privacy.report import round_up

_FORMAT = "{percentage:3.0f}%|{bar}| step {n}/{total}{postfix}, {remaining} left"
_EPSILON_MARKS = 50


def say(message: str) -> None:
  """Prints a line without breaking the progress bar."""
  if not jax.distributed.is_initialized() or processes.is_first():  # It starts JAX.
    tqdm.write(message, file=sys.stderr)


def progress_bar(plan: PrivacyPlan, start: int) -> tqdm:
  """A bar over the plan's steps, redrawn less often when it goes to a log."""
  return tqdm(
    total=plan.steps,
    initial=start,
    postfix=spent_so_far(plan, start),
    bar_format=_FORMAT,
    mininterval=0.1 if sys.stderr.isatty() else 10,
    file=sys.stderr,
    disable=not processes.is_first(),
  )


def spent_so_far(plan: PrivacyPlan, step: int) -> str:
  """A bound on the ε spent: that at the next of a few marks, as accounting is slow."""
  if math.isinf(plan.epsilon()):
    return "NO PRIVACY"
  stride = math.ceil(plan.steps / _EPSILON_MARKS)
  mark = min(stride * math.ceil(step / stride), plan.steps)
  return f"ε ≤ {round_up(plan.epsilon(mark))} spent"
