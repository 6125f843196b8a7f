"""One run, from its config to its release."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from dpgeo import checks, files
from dpgeo.data.tasks import load_splits
from dpgeo.models.export import save_pretrained
from dpgeo.privacy.ledger import spent
from dpgeo.privacy.plan import PrivacyPlan
from dpgeo.privacy.report import describe, json_number, privacy_report
from dpgeo.training import build, identity
from dpgeo.training.checkpoints import open_checkpoints
from dpgeo.training.config import check_config, flatten, to_json
from dpgeo.training.curves import draw_curves
from dpgeo.training.folder import RunFolder
from dpgeo.training.loop import Loop
from dpgeo.training.progress import say
from dpgeo.training.step import RunState, initial_state, make_step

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
  check_config(config)
  folder = RunFolder(workdir)
  if folder.finished():
    return _finished_results(config, folder)

  splits = load_splits(config.data.task, config.data.train, config.data.eval, data_dir)
  plan = build.plan(config, len(splits.train))
  tx = build.optimizer(config, plan)
  _announce(config, plan, splits.label)
  pretrained = build.model(config)
  records = build.tokens(config, pretrained, splits.train, "training")
  pairs = build.spread(splits.eval, config.data.max_eval_records)
  held_out = build.tokens(config, pretrained, pairs, "held-out") if pairs else None
  state, base = initial_state(pretrained.model, tx)
  notes = identity.identify(config, pretrained, records, held_out)
  notes["history"] = []

  with (
    folder.claimed(),
    open_checkpoints(folder.private / "checkpoints") as checkpoints,
  ):
    step = make_step(tx, config.train.microbatch_size)
    loop = Loop(config.train, step, base, records, held_out, folder, checkpoints, notes)
    state = loop.run(_begin(loop, state, config))

    if not folder.release.exists():
      model = base.merge(state.params, state.lora_start)
      with folder.releasing() as release:
        save_pretrained(dataclasses.replace(pretrained, model=model), release)
        files.write_json(release / "privacy.json", privacy_report(state.optimizer))
    draw_curves(folder.curves, notes["history"], spent(state.optimizer).plan)
    results = _results(config, splits.label, state, notes["history"])
    files.write_json(folder.results, results)
  return results


def _begin(loop: Loop, state: RunState, config: ConfigDict) -> RunState:
  """The newest checkpoint's state, or else `state`, once its secrets are stored."""
  if stored := loop.checkpoints.notes():
    identity.check_resumable(stored, loop.notes, loop.folder.root)
    state = loop.checkpoints.restore(state)
    loop.notes["history"] = stored["history"]
    say(f"Resuming after step {spent(state.optimizer).steps}.")
  else:
    loop.folder.check_no_outputs()
    loop.evaluate(state)
    loop.save(state)
  files.write_json(loop.folder.config, to_json(config))
  loop.folder.write_metrics(loop.notes["history"])
  return state


def _announce(config: ConfigDict, plan: PrivacyPlan, data: str) -> None:
  say(f"Training {config.model.name} with {config.optimizer.name} on {data}.")
  say(
    f"Plan: {plan.steps:,} Poisson lots of about {plan.lot_size:,} from "
    f"{plan.num_examples:,} records, σ = {plan.noise_multiplier:.4g}. {describe(plan)}"
  )
  if plan.noise_multiplier and plan.delta * plan.num_examples >= 1:
    say(
      f"Warning: δ = {plan.delta:g} is at least 1/N, which would allow whole records "
      f"to be published. Set privacy.delta well below {1 / plan.num_examples:.2g}."
    )


def _results(
  config: ConfigDict, data: str, state: RunState, history: list[dict[str, Any]]
) -> dict[str, Any]:
  cost = spent(state.optimizer)
  results = {
    "format_version": RESULTS_FORMAT_VERSION,
    "model": config.model.name,
    "data": data,
    "optimizer": config.optimizer.name,
    "steps": cost.steps,
    "epsilon": json_number(cost.epsilon),
    "delta": cost.delta,
    "guarantee": describe(cost.plan, cost.steps),
  }
  if "eval_nll" in history[0]:
    results["eval_nll_before"] = history[0]["eval_nll"]
    results["eval_nll"] = history[-1]["eval_nll"]
  return results


def _finished_results(config: ConfigDict, folder: RunFolder) -> dict[str, Any]:
  stored = flatten(json.loads(folder.config.read_text(encoding="utf-8")))
  if changes := identity.changed_settings(stored, flatten(config)):
    raise checks.UsageError(
      f"{folder.root} holds a finished run, in which {'; '.join(changes)}. Give a new "
      "--workdir, so that nothing is overwritten."
    )
  say(
    f"{folder.root} holds a finished run with these settings, so nothing was trained "
    "and no data was read. To train again, give a new --workdir."
  )
  return json.loads(folder.results.read_text(encoding="utf-8"))
