"""`privacy.bands` in the trainer: its choice, its report, and its resuming."""

import json

import dp_accounting
import jax
import numpy as np
import pytest
from absl import flags

import dpgeo
from dpgeo import hardware, training
from dpgeo.configs import finetune
from dpgeo.experiments import cli, config_flag
from dpgeo.privacy.ancestry import Ancestor, composed
from dpgeo.privacy.plan import from_json
from dpgeo.privacy.queries import making_room
from dpgeo.privacy.selection import Selection
from dpgeo.settings import defaults
from dpgeo.settings.config import read
from dpgeo.training import replay
from dpgeo.training.batches import Units
from dpgeo.training.loop import Loop
from tests.helpers import SECRET_KEY, make_plan, normal
from tests.privacy.test_bands import shortest_wait
from tests.training.runs import contents, read_json, tiny_config
from tests.trust.test_budget import total, write_run

PLAN = make_plan(1.0, lot_size=40, steps=11, num_examples=240, bands=3)


def recomputed(*reports):
  ledger = dp_accounting.pld.PLDAccountant()
  for report in reports:
    noise = dp_accounting.GaussianDpEvent(report["noise_multiplier"])
    turn = dp_accounting.PoissonSampledDpEvent(report["accounted_sampling_rate"], noise)
    ledger.compose(turn, report["accounted_steps"])
  return pytest.approx(ledger.get_epsilon(reports[0]["delta"]), rel=2e-3)


def fit(workdir, stop_after=None, plan=PLAN, key=SECRET_KEY, **fields):
  def stop(step, _):
    if step == stop_after:
      raise KeyboardInterrupt

  task = training.Task(
    params={"w": np.zeros(5000, "f")},
    loss=lambda params, x: x * params["w"].sum(),
    data=np.zeros(480, "f") if "users" in fields else normal(0, 240),
    **fields,
  )
  tx = dpgeo.dp_sgd(1.0, plan, clip_norm=1.0, key=key)
  options = {"checkpoint_every": 4, "eval_every": 5, "callback": stop}
  return training.fit(task, tx, plan, workdir, **options)


def test_an_interrupted_run_ends_bit_identical(tmp_path):
  fit(tmp_path / "whole")
  with pytest.raises(KeyboardInterrupt):
    fit(tmp_path / "broken", 5)
  fit(tmp_path / "broken")
  assert contents(tmp_path / "broken/release") == contents(tmp_path / "whole/release")


def test_fresh_secrets_keep_the_groups_and_the_past_noise(
  tmp_path, monkeypatch, capsys
):
  steps, draws = {}, Units.draws

  def watched(self, plan, key, start, group_key):
    for step, (rows, mask) in enumerate(
      draws(self, plan, key, start, group_key), start
    ):
      steps[step] = np.isin(np.arange(1, 481, 2), rows[mask])  # Each user's first.
      yield rows, mask

  monkeypatch.setattr(Units, "draws", watched)
  monkeypatch.setattr(replay, "is_exact", lambda *_: False)
  users = np.arange(480) // 2
  with pytest.raises(KeyboardInterrupt):
    fit(tmp_path, 5, key=None, users=users)
  lost, result = steps[4], fit(tmp_path, key=None, users=users)
  assert "fresh batches and noise" in capsys.readouterr().err
  assert not np.array_equal(lost, steps[4])
  assert shortest_wait(np.array([steps[t] for t in range(11)])) == 3
  strategy = sum(c * np.eye(11, k=-j) for j, c in enumerate(PLAN.strategy))
  left = np.linalg.norm(np.linalg.inv(strategy).sum(axis=0)) / PLAN.lot_size
  assert result.params["w"].std() == pytest.approx(left, rel=0.06)  # 6 errors.
  assert result.report["privacy_unit"] == "person"


def test_other_bands_do_not_resume_a_run(tmp_path):
  with pytest.raises(KeyboardInterrupt):
    fit(tmp_path, 5, make_plan(1.0, 40, 11, 240))
  with pytest.raises(dpgeo.UsageError, match="bands was 1 and is now 3"):
    fit(tmp_path)


def test_reports_and_descendants_give_epsilon_to_dp_accounting(tmp_path, capsys):
  first = fit(tmp_path / "first").report
  assert (first["sampler"], first["bands"]) == ("cyclic_poisson", 3)
  assert first["epsilon"] == recomputed(first)
  assert read_json(tmp_path / "first/planned_privacy.json") == first
  second = fit(tmp_path / "second", base=tmp_path / "first/release").report
  assert second["epsilon"] == recomputed(second, *second["ancestors"])
  assert from_json(second["ancestors"][0]) == PLAN
  assert total(capsys, tmp_path)["epsilon"] == recomputed(first, second)


@pytest.mark.parametrize(
  ("changes", "message"),
  [
    ({"sampler": "poisson"}, "Its sampler is 'poisson'"),
    ({"accounted_steps": 1}, "Its accounted_steps is 1"),
    ({"accounted_sampling_rate": 0.1}, "Its accounted_sampling_rate is 0.1"),
    ({"bands": 1, "strategy": []}, "Its sampler is 'cyclic_poisson'"),
    ({"strategy": [1, 0.5, 0.3]}, "strategy has norm"),
    ({"strategy": None}, "strategy is damaged"),
    ({"epsilon": make_plan(1.0, 40, 4, 240).epsilon()}, "its own fields give"),
  ],
)
def test_budget_refuses_a_report_that_disagrees(changes, message, tmp_path, capsys):
  assert cli.main(["budget", write_run(tmp_path, PLAN, **changes)]) == 2
  assert message in capsys.readouterr().err


def test_budget_plans_with_bands(capsys):
  given = "--num_examples=240 --batch_size=40 --steps=11 --noise_multiplier=1 --bands=3"
  assert cli.main(["budget", "--json", *given.split()]) == 0
  assert json.loads(capsys.readouterr().out)["epsilon"] == PLAN.epsilon()


def test_a_selection_of_labels_makes_room_under_bands():
  selection = Selection.within(4.0, PLAN.delta, 1)
  run = Ancestor(making_room(PLAN, 4.0, [selection]), "record")
  earlier = selection.before(run, 0)
  assert earlier.plan.turns() == (1.0, 1)
  assert 3.99 < composed([earlier, run], PLAN.delta) <= 4


def planned(size=1000, **changes):
  config = finetune.get_config()
  usual = {"privacy.bands": "auto", "optimizer.name": "dp_adam", "train.steps": 100}
  config.update_from_flattened_dict(usual | {"privacy.lot_size": 500} | changes)
  return defaults.planned(read(config), 10_000, lambda: size)


def test_auto_follows_epsilon_and_the_memory(monkeypatch):
  monkeypatch.setattr(hardware, "capacity", lambda: 8e6)
  settings, plan = planned()
  assert 8 <= plan.bands == settings.privacy.bands <= 20
  assert planned(size=400_000)[1].bands == 3  # Two copies fit in an eighth.
  assert planned(size=2e6)[1].bands == 1
  for epsilon in (1.0, np.inf):
    assert planned(**{"privacy.epsilon": epsilon})[1].bands == 1


def test_a_language_model_with_unset_bands_has_independent_noise():
  assert planned(**{"privacy.bands": None}) == planned(**{"privacy.bands": 1})


def drift(bands):
  """How far a weak and steady signal moves Adam at its default rate."""
  settings, plan = planned(**{"privacy.bands": bands})
  rate = settings.optimizer.learning_rate
  tx = dpgeo.dp_adam(rate, plan, clip_norm=1.0, b1=0.0, key=SECRET_KEY)
  params, grads = np.zeros(10_000, np.float32), np.full((10, 10_000), 0.01, np.float32)
  state, update, moved = tx.init(params), jax.jit(tx.update), 0.0
  for _ in range(plan.steps):
    step, state = update(grads, state, params)
    moved += float(step.mean())
  return moved


def test_a_default_rate_keeps_the_signal_s_pace_under_bands():
  assert drift(16) == pytest.approx(drift(1), rel=0.15)


def test_an_imitation_has_the_real_run_s_rate_and_no_noise_raises_none():
  def rate(**changes):
    return planned(**{"privacy.bands": 4} | changes)[0].optimizer.learning_rate

  usual = rate(**{"privacy.bands": 1})
  assert rate(**{"privacy.scale_down": 8}) == rate() > usual
  assert rate(**{"privacy.epsilon": np.inf}) == usual


def test_the_strategy_and_only_a_default_rate_follow_the_optimizer():
  _, plan = planned(**{"privacy.bands": 4})
  for change in ({"optimizer.b1": 0.3}, {"optimizer.schedule": "constant"}):
    own = {"privacy.bands": 4, "optimizer.learning_rate": 0.5}
    settings, other = planned(**own, **change)
    assert other.strategy != plan.strategy and settings.optimizer.learning_rate == 0.5


@pytest.mark.parametrize(("text", "value"), [("auto", "auto"), ("8", 8)])
def test_the_flag_takes_a_number_or_auto(text, value):
  arguments = ["--config=finetune", f"--config.privacy.bands={text}"]
  config, _ = config_flag.parse_with_config(flags.FlagValues(), arguments, "")
  assert read(config).privacy.bands == value


@pytest.mark.parametrize("value", ["many", 0, 2.5, True])
def test_other_values_are_refused(value):
  with pytest.raises(dpgeo.UsageError, match=r"privacy\.bands="):
    planned(**{"privacy.bands": value})


def test_a_language_model_keeps_the_bands_that_auto_chose(
  tiny_gpt2, tmp_path, monkeypatch, capsys
):
  settings = {"privacy.bands": "auto", "privacy.lot_size": 100, "privacy.epsilon": 30.0}
  config = tiny_config(tiny_gpt2, **settings, **{"lora.rank": 2})
  training.dry_run(config)
  said, save = capsys.readouterr(), Loop.save

  def save_and_stop(self, state):
    save(self, state)
    if dpgeo.spent(state.optimizer).steps:
      raise KeyboardInterrupt

  with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
    patch.setattr(Loop, "save", save_and_stop)
    training.train(config, tmp_path)
  monkeypatch.setattr(hardware, "capacity", lambda: 1)
  training.train(config, tmp_path)
  report = read_json(tmp_path / "release/privacy.json")
  assert report["bands"] > 1 and report["epsilon"] == recomputed(report)
  assert f"in {report['bands']} bands" in said.err
  assert f"past noise of {report['bands']} bands" in said.out
