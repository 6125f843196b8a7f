"""Reading a config: its names, its optimizers' options, and what is refused."""

import copy
import dataclasses
import json
import math
import warnings

import pytest
from absl import flags
from ml_collections import ConfigDict

import dpgeo
from dpgeo import training
from dpgeo.checks import Notice
from dpgeo.experiments import cli, config_flag
from dpgeo.optimizers import METHODS
from dpgeo.optimizers.method import Method
from dpgeo.settings import recipe, schema
from dpgeo.settings.config import flatten, read, to_json
from tests.helpers import make_plan
from tests.training.runs import tiny_config


def warnings_of(name, **options):
  overrides = {f"optimizer.{key}": x for key, x in ({"name": name} | options).items()}
  with warnings.catch_warnings(record=True, action="always", category=Notice) as seen:
    recipe.warn_of_unused(read(tiny_config("", **overrides)).optimizer)
  return " ".join(str(warning.message) for warning in seen)


@pytest.mark.parametrize(
  ("name", "option", "value", "reason"),
  [
    ("dp_adamw", "subtract_noise", True, "dp_adamw has no such option"),
    ("prism_muon", "b1", 0.6, "Its options are: momentum"),
    ("dp_sgd", "newton_schulz.steps", 3, "no such option"),
    ("dp_adam", "disk_kappa", 0.5, "optimizer.disk is off"),
    ("dp_adam", "variance_floor", 1e-6, "optimizer.subtract_noise is off"),
    ("prism_muon", "probes", 2, "optimizer.bias_correction is off"),
  ],
)
def test_an_option_without_effect_is_named(name, option, value, reason):
  said = warnings_of(name, **{option: value})
  assert f"optimizer.{option.split('.')[0]} is set, but is ignored" in said
  assert reason in said


def test_options_in_effect_reach_the_optimizer_without_a_word():
  assert [name for name in METHODS if warnings_of(name)] == []
  options = {"b1": 0.5, "eps": 1e-3, "disk": True, "disk_kappa": 0.5}
  assert warnings_of("dp_adam", **options) == ""
  config = tiny_config("", **{f"optimizer.{n}": x for n, x in options.items()})
  built = recipe.Recipe.of(read(config), make_plan())
  assert dict(built.options).items() >= {("b1", 0.5), ("eps", 1e-3)}
  assert built.disk == (0.5, 0.5)


@pytest.mark.parametrize("name", ["dp_sgd", "prism", "prism_muon"])
@pytest.mark.parametrize(
  ("option", "value"),
  [
    ("b1", 7.0),
    ("adam_b1", 1.0),
    ("floor", "bogus"),
    ("probes", 0),
    ("newton_schulz.polynomial", "x"),
  ],
)
def test_an_impossible_value_is_refused_under_any_optimizer(name, option, value):
  with pytest.raises(dpgeo.UsageError, match=f"{option.split('.')[-1]}={value!r}"):
    warnings_of(name, **{option: value})


def test_every_declared_optimizer_is_exported_and_every_option_has_a_field():
  fields = training.default_config().optimizer
  for name, method in METHODS.items():
    assert getattr(dpgeo, name) is method.factory
    assert [option for option in method.options if option not in fields] == []
  assert {name for name in dpgeo.__all__ if name.startswith("dp_")} <= {*METHODS}


def test_a_new_declaration_gives_its_option_a_typed_field(monkeypatch):
  def dp_new(learning_rate, plan, *, clip_norm, sharpness: float = 2.0): ...

  monkeypatch.setitem(METHODS, "dp_new", Method(dp_new, adapters=True))
  config = training.default_config()
  assert config.optimizer.sharpness is None
  assert config.optimizer.get_type("sharpness") is float
  assert schema.rank_of(None, "dp_new") == 16


def test_the_field_s_words_are_the_same_settings():
  config = copy.deepcopy(training.default_config())
  config.privacy.batch_size = 7
  config.update_from_flattened_dict({"data.user": "id", "data.max_records_per_user": 3})
  released = training.default_config()
  released.privacy.lot_size, released.data.person = 7, "id"
  released.data.max_records_per_person = 3
  assert (released.privacy.batch_size, released["data.user"]) == (7, "id")
  assert flatten(read(config)) == flatten(read(released))
  with pytest.raises(AttributeError):
    config.privacy.batchsize = 1
  config.task_options.width = 3
  with pytest.raises(dpgeo.UsageError, match="leave task and task_options unset"):
    read(config)
  rebuilt = released.to_dict()
  rebuilt["data"]["user"] = ""
  with pytest.raises(dpgeo.UsageError, match="two names for one setting"):
    read(ConfigDict(rebuilt))

  arguments = ["--config=finetune", "--config.privacy.batch_size", "7"]
  arguments.append("--config.data.user=id")
  parsed, _ = config_flag.parse_with_config(flags.FlagValues(), arguments, "")
  assert (parsed.privacy.lot_size, parsed.data.person) == (7, "id")


def test_batch_size_is_lot_size_in_a_plan_and_in_a_flag(capsys):
  plan = make_plan(1.0, lot_size=5)
  fields = dataclasses.asdict(plan)
  assert dpgeo.PrivacyPlan(batch_size=fields.pop("lot_size"), **fields) == plan
  assert plan.batch_size == 5
  with pytest.raises(dpgeo.UsageError, match="two names"):
    dpgeo.PrivacyPlan(batch_size=5, lot_size=6, **fields)
  common = ["budget", "--num_examples=1000", "--steps=100", "--noise_multiplier=1"]
  assert cli.main([*common, "--batch_size=5", "--json"]) == 0
  assert str(plan.epsilon()) in capsys.readouterr().out


@pytest.mark.parametrize("bound", [8.0, math.inf])
def test_a_stored_config_reads_back(bound):
  changes = {"privacy.epsilon": bound, "privacy.clip_norm": bound, "data.user": "inf"}
  settings = read(tiny_config("model", **changes, **{"data.train": "notes.csv"}))
  stored = json.dumps(to_json(settings), allow_nan=False)
  assert read(ConfigDict(json.loads(stored))) == settings


def test_a_config_file_runs_once(tmp_path, capsys):
  (tmp_path / "mine.py").write_text(
    "from dpgeo.training import default_config\nprint('loaded')\n"
    "def get_config():\n  print('called')\n  return default_config()\n"
  )
  config_flag.parse_with_config(
    flags.FlagValues(), [f"--config={tmp_path}/mine.py"], ""
  )
  assert capsys.readouterr().out.split() == ["loaded", "called"]
