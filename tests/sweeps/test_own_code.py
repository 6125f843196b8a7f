"""A user's own optimizer, loss and task, through `train`, `sweep` and `table`."""

import importlib
import re
import sys
import types
from pathlib import Path

import pytest

from dpgeo import source_code
from dpgeo.experiments import cli
from tests.training.runs import read_json

PAGE = (Path(__file__).parents[2] / "docs/your_idea.md").read_text(encoding="utf-8")
MINE = """
import dpgeo, jax, numpy as np, optax
from dpgeo import training
from helper import TARGET

def task(config):
  data = np.full((200, 2), TARGET * config.task_options.get("times", 1), "f")
  return training.Task(
    params={"w": np.zeros(2, "f")},
    loss=lambda p, x: ((p["w"] - x) ** 2).sum(),
    data=data,
    evaluate=lambda p: {"loss": ((p["w"] - data[0]) ** 2).sum(), "w": p["w"][0]},
  )

def seeded(rate, plan, *, clip_norm):
  return dpgeo.dp_sgd(rate, plan, clip_norm=clip_norm, key=jax.random.key(0))

def plain(rate, plan, *, clip_norm):
  return optax.sgd(rate)

def quiet(rate, plan, *, clip_norm):
  import dataclasses
  plan = dataclasses.replace(plan, noise_multiplier=0.01)
  return dpgeo.dp_sgd(rate, plan, clip_norm=clip_norm)

def leaky(rate, plan, *, clip_norm):
  tx = dpgeo.dp_sgd(rate, plan, clip_norm=clip_norm)
  update = lambda summed, *rest: (summed.total, tx.update(summed, *rest)[1])
  return optax.GradientTransformation(tx.init, update)
"""
SMALL = {
  "privacy.accountant": "rdp",
  "privacy.batch_size": 20,
  "train.steps": 3,
  "train.eval_every": 0,
  "train.checkpoint_every": 0,
}


def flags(**settings):
  return [f"--config.{name}={value}" for name, value in (SMALL | settings).items()]


def forget():
  """As a new process would."""
  for name in ("idea", "custom", "helper"):
    sys.modules.pop(name, None)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  monkeypatch.setattr(sys, "path", list(sys.path))
  monkeypatch.setattr(sys, "dont_write_bytecode", True)
  Path("custom.py").write_text(MINE)
  Path("helper.py").write_text("TARGET = 1.0\n")
  yield
  forget()


def test_the_page_goes_from_an_idea_to_a_table(tiny_gpt2, capsys):
  saved = re.findall(r"Save this as `(.*?)`.*?```python\n(.*?)```", PAGE, re.DOTALL)
  for name, code in saved:
    Path(name).write_text(code)
  sweep, table = (
    x.split() for x in re.findall(r"^dpgeo ((?:sweep|table) .*)$", PAGE, re.MULTILINE)
  )
  tiny = {"model.name": tiny_gpt2, "lora.targets": "up", "train.buckets": 1}
  tiny |= {"data.max_eval_records": 8, "data.max_length": 64, "train.diagnostics": True}
  assert cli.main([*sweep, "--trials=1", *flags(**tiny)]) == 0
  capsys.readouterr()
  assert cli.main(table) == 0
  rows = re.findall(
    r"^\| (.*?) \| adapters of rank 8 \|", capsys.readouterr().out, re.M
  )
  assert rows == [r"prism\_muon", "Lion", r"prism\_muon, smoothed"]
  for path in Path("runs/compare").rglob("results.json"):
    assert read_json(path)["eval_nll"] < read_json(path)["eval_nll_before"]


def test_a_language_model_is_trained_under_the_given_loss(tiny_gpt2):
  Path("idea.py").write_text(
    "from dpgeo import training\n"
    "def task():\n"
    "  return training.LanguageModeling(loss=lambda logits, *_: 0 * logits.sum() + 7)\n"
  )
  tiny = {"model.name": tiny_gpt2, "task": "idea:task", "train.diagnostics": True}
  tiny |= {"optimizer.name": "dp_sgd", "train.buckets": 1, "data.max_eval_records": 0}
  assert cli.main(["train", "--config=quickstart", "--workdir=r", *flags(**tiny)]) == 0
  assert Path("r/private/diagnostics.jsonl").read_text().count('"train_loss": 7.0') == 3


def test_a_task_is_tuned_and_tabled_and_an_edit_is_never_mixed_in(capsys):
  own = {
    "task": "custom:task",
    "optimizer.name": "dp_sgd",
    "optimizer.learning_rate": 2,
  }
  sweep = ["sweep", "--config=quickstart", "--workdir=s", *flags(**own), "--trials=2"]
  sweep.append("--grid=task_options.times=-3")
  assert cli.main(sweep) == 0
  assert cli.main(["table", "--workdir=s"]) == 0
  table = capsys.readouterr().out
  assert "| Validation loss | Validation w |" in table
  trials = map(read_json, Path("s").rglob("results.json"))
  best = min(trials, key=lambda results: results["eval_loss"])
  assert best["eval_loss_before"] == 2 * 3**2
  shown = re.search(r"\| -3 \| 2 weights \|.*\| (\S+) \|$", table, re.MULTILINE)
  assert float(shown[1]) == pytest.approx(best["eval_w"], abs=0.005)

  Path("helper.py").write_text("TARGET = 2.0\n")
  forget()
  assert cli.main([*sweep, "--seeds=2"]) == 2
  assert "the code of the task has changed" in capsys.readouterr().err


def test_a_fingerprint_follows_a_reload_and_knows_a_script(monkeypatch):
  monkeypatch.syspath_prepend(Path.cwd())
  before = source_code.fingerprint("custom:task")
  Path("custom.py").write_text(MINE + "\nMORE = 1\n")
  assert source_code.fingerprint("custom:task") == before  # It still runs the old code.
  module = importlib.reload(sys.modules["custom"])
  assert (after := source_code.fingerprint("custom:task")) != before
  script = types.ModuleType("__main__")
  script.__file__, script.task = module.__file__, module.task
  monkeypatch.setitem(sys.modules, "__main__", script)
  assert source_code.fingerprint("__main__:task") == after


def train(workdir, **settings):
  own = {"task": "custom:task", "optimizer.name": "custom:seeded"} | settings
  return cli.main(
    ["train", "--config=quickstart", f"--workdir={workdir}", *flags(**own)]
  )


def test_a_seed_in_the_user_s_optimizer_is_not_used(capsys):
  assert train("a") == train("b") == 0
  assert "Held-out loss: 2.000 → " in capsys.readouterr().out
  first, second = (read_json(Path(run, "results.json"))["eval_w"] for run in "ab")
  assert first != second


@pytest.mark.parametrize(
  ("settings", "message"),
  [
    ({"optimizer.name": "custom:plain"}, "no privacy mechanism"),
    ({"optimizer.name": "custom:quiet"}, "another plan, in which noise_multiplier"),
    ({"optimizer.name": "custom:leaky"}, "before the noise is added"),
    ({"optimizer.name": "custom:lost"}, "did not load"),
    ({"optimizer.options.beta": 1}, "takes no beta="),
    ({"privacy.clipping": "automatic"}, "takes no clipping="),
    ({"optimizer.name": "dp_sgd", "optimizer.options.b": 1}, "optimizer of your own"),
    ({"task": "e2e"}, "A benchmark goes in data.task"),
    ({"task": "os:getcwd"}, "returned a str"),
    ({"data.user": "id"}, "the task names no users"),
  ],
)
def test_what_is_refused(settings, message, capsys):
  assert train("run", **settings) == 2
  assert message in capsys.readouterr().err
  assert not Path("run").exists()


def test_a_language_model_s_optimizer_is_checked_too(tiny_gpt2, capsys):
  leaky = {"task": "", "optimizer.name": "custom:leaky", "model.name": tiny_gpt2}
  assert train("run", **leaky) == 2
  assert "before the noise is added" in capsys.readouterr().err
