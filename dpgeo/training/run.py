"""One run, from its config to its release."""

import dataclasses
import time
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from dpgeo import checks, files
from dpgeo.evaluation.text_model import TextModel
from dpgeo.privacy.ledger import spent
from dpgeo.privacy.report import describe, json_number
from dpgeo.training import build, identity
from dpgeo.training.checkpoints import open_checkpoints
from dpgeo.training.config import check_config, flatten, to_json
from dpgeo.training.curves import draw_curves
from dpgeo.training.folder import RunFolder
from dpgeo.training.job import Job
from dpgeo.training.loop import Loop
from dpgeo.training.progress import say
from dpgeo.training.release import write_release
from dpgeo.training.step import RunState, initial_state

RESULTS_FORMAT_VERSION = 1


def train(
  config: ConfigDict, workdir: str | Path, *, data_dir: str | Path | None = None
) -> dict[str, Any]:
  """Runs `config` in `workdir`, resuming an interrupted run, and returns its results.

  Args:
    config: the settings; see `default_config`.
    workdir: the run's folder. A finished run in it is reported, never overwritten.
    data_dir: a folder of benchmark files. Without it they are downloaded.
  """
  began = time.monotonic()
  check_config(config)
  folder = RunFolder(workdir)
  if folder.finished():
    return _finished_results(config, folder)

  split_secret = folder.split_secret()
  job = Job.prepare(config, data_dir, split_secret)
  pretrained = build.model(job.config)
  state, base = initial_state(pretrained.model, job.recipe(job.rate))
  notes = identity.identify(job, pretrained.folder)
  notes["history"] = []

  with (
    folder.claimed(),
    open_checkpoints(folder.checkpoints) as checkpoints,
  ):
    microbatches = job.microbatches(state, base)
    say(f"Microbatches: {'; '.join(map(str, microbatches))}.")
    loop = Loop(job, microbatches, base, folder, checkpoints, notes, began)
    with loop.within_memory():
      state = loop.run(_begin(loop, state, config, split_secret))

    if not folder.release.exists():
      model = base.merge(state.params, state.lora_start)
      trained = dataclasses.replace(pretrained, model=model)
      with folder.releasing() as release:
        write_release(
          TextModel(trained, job.outline.vocabulary, job.template),
          job.report(state.optimizer),
          release,
        )
    results = _results(job, state, notes["history"])
    draw_curves(folder.curves, notes["history"], results["guarantee"])
    files.write_json(folder.results, results)
  return results


def _begin(
  loop: Loop, state: RunState, config: ConfigDict, split_secret: int
) -> RunState:
  """The newest checkpoint's state, or else `state`, once its secrets are stored."""
  if stored := loop.checkpoints.notes():
    identity.check_resumable(stored, loop.notes, loop.folder.root)
    state = loop.checkpoints.restore(state)
    loop.notes["history"] = stored["history"]
    say(f"Resuming after step {spent(state.optimizer).steps}.")
  else:
    loop.folder.check_no_outputs()
    files.write_json(loop.folder.split, {"secret": str(split_secret)})
    loop.evaluate(state)
    loop.save(state)
  files.write_json(loop.folder.config, to_json(config))
  loop.folder.write_metrics(loop.notes["history"])
  return state


def _results(
  job: Job, state: RunState, history: list[dict[str, Any]]
) -> dict[str, Any]:
  cost = spent(state.optimizer)
  results = {
    "format_version": RESULTS_FORMAT_VERSION,
    "model": job.config.model.name,
    "data": job.label,
    "optimizer": job.config.optimizer.name,
    "learning_rate": job.rate,
    "steps": cost.steps,
    "epsilon": json_number(cost.epsilon),
    "delta": cost.delta,
    "guarantee": describe(cost.plan, cost.steps, job.unit),
    "device": jax.devices()[0].device_kind,
  }
  if "eval_nll" in history[0]:
    results["eval_nll_before"] = history[0]["eval_nll"]
    results["eval_nll"] = history[-1]["eval_nll"]
  return results


def _finished_results(config: ConfigDict, folder: RunFolder) -> dict[str, Any]:
  stored = flatten(folder.stored_config())
  if changes := identity.changed_settings(stored, flatten(config)):
    raise checks.UsageError(
      f"{folder.root} holds a finished run, in which {'; '.join(changes)}. Give a new "
      "--workdir, so that nothing is overwritten."
    )
  say(
    f"{folder.root} holds a finished run with these settings, so nothing was trained "
    "and no data was read. To train again, give a new --workdir."
  )
  return folder.stored_results()
