import json

import pytest

from dpgeo.experiments import cli

BUDGET = ["budget", "--num_examples=9919", "--lot_size=64", "--steps=300"]
TRAIN = ["train", "--config=quickstart", "--workdir=run"]


def test_budget_goes_both_ways(capsys):
  assert cli.main([*BUDGET, "--epsilon=3"]) == 0
  sigma = capsys.readouterr().out.split()[1]
  assert float(sigma) == pytest.approx(0.64132, abs=2e-5)
  assert cli.main([*BUDGET, f"--noise_multiplier={sigma}", "--json"]) == 0
  assert 2.99 < json.loads(capsys.readouterr().out)["epsilon"] <= 3


def test_budget_labels_no_privacy(capsys):
  assert cli.main([*BUDGET, "--noise_multiplier=0"]) == 0
  assert "NO PRIVACY" in capsys.readouterr().out


@pytest.mark.parametrize(
  ("arguments", "shown"),
  [
    ([], "dpgeo train"),
    (["budget", "--help"], "--lot_size"),
    (["train", "-h"], "e2e, finetune, muon_dart"),
  ],
)
def test_help(arguments, shown, capsys):
  with pytest.raises(SystemExit) as stop:
    raise SystemExit(cli.main(arguments))
  assert stop.value.code == 0
  assert shown in capsys.readouterr().out


def test_train_takes_a_config_file_and_overrides_in_any_order(
  tiny_gpt2, tmp_path, capsys
):
  (tmp_path / "mine.py").write_text(
    "from tests.training.runs import tiny_config\n"
    f"def get_config(): return tiny_config({str(tiny_gpt2)!r})\n"
  )
  overrides = [
    "--config.train.steps",
    "2",
    "--config.lora.rank=2",
    "--config.privacy.epsilon=3",
  ]
  arguments = [
    *overrides,
    "--config",
    str(tmp_path / "mine.py"),
    f"--workdir={tmp_path}/run",
  ]
  assert cli.main(["train", *arguments]) == 0
  assert "(ε = 3, δ = 1e-05)" in capsys.readouterr().out
  assert json.loads((tmp_path / "run" / "results.json").read_text())["steps"] == 2
  assert (tmp_path / "run" / "release" / "adapter_model.safetensors").exists()


@pytest.mark.parametrize(
  ("arguments", "parts"),
  [
    (["trian"], ["'trian'", "Did you mean 'train'"]),
    (BUDGET, ["--epsilon", "--noise_multiplier"]),
    (["budget", "--epsilon=1"], ["Missing --num_examples"]),
    ([*BUDGET, "--epsilon=0"], ["epsilon=0.0", "(0, inf]"]),
    ([*BUDGET, "--epsilon=x"], ["--epsilon=x"]),
    ([*BUDGET, "--epsilon=1", "--delta=1"], ["delta=1.0", "(0, 1)"]),
    ([*BUDGET, "--noise_multiplier=nan"], ["noise_multiplier=nan"]),
    (["train", "--workdir=run", "--config.seed=1"], ["Missing --config"]),
    (["train", "--config=quickstart"], ["Missing --workdir"]),
    (["train", "--config=quikstart"], ["Did you mean 'quickstart'"]),
    (
      ["train", "--config=e2e", "--workdir=run", "--data_dir=."],
      ["trainset.csv", "--data_dir"],
    ),
    ([*TRAIN, "stray"], ["'stray' is not a flag"]),
    (
      [*TRAIN, "--config.privacy.epsilom=3"],
      ["'privacy.epsilom'", "'privacy.epsilon'"],
    ),
    ([*TRAIN, "--config.privacy.epsilon=-1"], ["epsilon=-1.0", "inf means no privacy"]),
    ([*TRAIN, "--config.privacy.delta=1"], ["delta=1.0", "below 1/num_examples"]),
    ([*TRAIN, "--config.privacy.lot_size=20000"], ["lot_size=20000", "at most 10000"]),
    ([*TRAIN, "--config.train.steps=many"], ["train.steps=many"]),
    ([*TRAIN, "--config.train.microbatch_size=0"], ["train.microbatch_size=0", "≥ 1"]),
    ([*TRAIN, "--config.optimizer.name=muon"], ["'muon'", "dp_muon"]),
    ([*TRAIN, "--config.optimizer.schedule=step"], ["'step'", "cosine"]),
    ([*TRAIN, "--config.lora.start=zero"], ["lora_b = 0", "'spectral'"]),
    ([*TRAIN, "--config.lora.rank=0"], ["lora.rank=0", "≥ 1"]),
    ([*TRAIN, "--config.data.train=gone.csv"], ["gone.csv does not exist"]),
  ],
)
def test_a_wrong_argument_gets_one_line_and_writes_nothing(
  arguments, parts, tmp_path, monkeypatch, capsys
):
  monkeypatch.chdir(tmp_path)
  assert cli.main(arguments) == 2
  (line,) = capsys.readouterr().err.splitlines()
  assert [part for part in parts if part not in line] == []
  assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
  ("body", "message"),
  [
    ("c.privacy.epsilom = 3", "epsilom"),
    ("c.unlock().privacy.epsilom = 3", "Did you mean 'privacy.epsilon'"),
    ("c.train.steps = 'many'", "many"),
    ("return {}", "default_config"),
    ("c.model.name = (", "mine.py"),
  ],
)
def test_a_mistake_in_a_config_file_gets_one_message(body, message, tmp_path, capsys):
  (tmp_path / "mine.py").write_text(
    "from dpgeo.training import default_config\n"
    f"def get_config():\n  c = default_config()\n  {body}\n  return c\n"
  )
  assert (
    cli.main(["train", f"--config={tmp_path}/mine.py", f"--workdir={tmp_path}/run"])
    == 2
  )
  (line,) = capsys.readouterr().err.splitlines()
  assert message in line
