"""Takes a run from where it stands to the end of its plan."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from dpgeo import checks
from dpgeo.evaluation.nll import held_out_nll
from dpgeo.gradients.microbatches import Diagnostics
from dpgeo.privacy.ledger import spent
from dpgeo.privacy.report import json_number
from dpgeo.privacy.sampler import poisson_lots
from dpgeo.training import progress
from dpgeo.training.checkpoints import Checkpoints
from dpgeo.training.folder import RunFolder
from dpgeo.training.job import Job
from dpgeo.training.step import Base, RunState, Step


class Diverged(checks.UsageError):
  """The model is no longer finite."""


@dataclasses.dataclass(frozen=True)
class Loop:
  """The training loop, and what it reads and writes.

  Attributes:
    notes: stored with each checkpoint. Its "history" gains a row at each evaluation.
  """

  job: Job
  step: Step
  base: Base
  folder: RunFolder
  checkpoints: Checkpoints
  notes: dict[str, Any]

  def run(self, state: RunState) -> RunState:
    """Takes the remaining steps of the plan that the state itself holds."""
    cost, settings = spent(state.optimizer), self.job.config.train
    plan, start = cost.plan, cost.steps
    key = jax.random.wrap_key_data(state.sampling_secret, impl="threefry2x32")
    lots = poisson_lots(plan, self.job.members, key=key, start=start)

    def due(step: int, every: int) -> bool:
      return step == plan.steps or (every > 0 and step % every == 0)

    previous = None
    with progress.progress_bar(plan, start) as bar:
      for step, lot in enumerate(lots, start + 1):
        batch, mask = self.job.batch(*lot)
        state, diagnostics = self.step(state, self.base, batch, mask, self.job.rate)
        bar.set_postfix_str(progress.spent_so_far(plan, step), refresh=False)
        # Staying one step ahead keeps the device busy and the time left honest.
        jax.block_until_ready(previous or diagnostics)
        previous = diagnostics
        bar.update()
        if settings.diagnostics:
          self.folder.append_diagnostics(_row(step, diagnostics))
        if due(step, settings.eval_every):
          self.evaluate(state)
          self.folder.write_metrics(self.notes["history"])
        if due(step, settings.checkpoint_every):
          self.save(state)
    return state

  def evaluate(self, state: RunState) -> None:
    """Adds the state's ε and held-out NLL to the history."""
    cost = spent(state.optimizer)
    row = {"step": cost.steps, "epsilon": json_number(cost.epsilon)}
    if self.job.held_out is not None:
      model = self.base.merge(state.params, state.lora_start)
      nll = held_out_nll(
        model, self.job.held_out, self.job.config.train.microbatch_size
      )
      if not math.isfinite(nll):
        raise _diverged(cost.steps)
      row["eval_nll"] = nll
      progress.say(f"Step {cost.steps}: held-out NLL {nll:.4f}")
    self.notes["history"].append(row)

  def save(self, state: RunState) -> None:
    """Writes a checkpoint, unless the weights are no longer finite."""
    step = spent(state.optimizer).steps
    if not all(jnp.isfinite(x).all() for x in jax.tree.leaves(state.params)):
      raise _diverged(step)
    self.checkpoints.save(step, state, self.notes)


def _row(step: int, diagnostics: Diagnostics) -> dict[str, Any]:
  examples = int(diagnostics.examples)
  return {
    "step": step,
    "drawn_lot_size": examples,
    "train_loss": json_number(float(diagnostics.loss_sum) / max(examples, 1)),
    "clip_fraction": int(diagnostics.clipped) / max(examples, 1),
  }


def _diverged(step: int) -> Diverged:
  return Diverged(
    f"Training diverged: by step {step} the model was no longer finite. Start again in "
    "a new --workdir with a lower optimizer.learning_rate."
  )
