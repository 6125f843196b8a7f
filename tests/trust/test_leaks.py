"""Nothing of the records or the secrets shows outside `private/`, but in a `Notice`."""

import json
import pickle
import re
import shutil
import warnings

import numpy as np
import pytest

import dpgeo
from dpgeo import models, training
from dpgeo.checks import Notice
from dpgeo.experiments import cli
from dpgeo.privacy import randomness
from tests.training.runs import contents, read_json, tiny_config

MARK = "Zq7xPatient"
SETTINGS = {"data.task": "", "data.train": "notes.jsonl", "data.person": "id"}


def run_on(completions, folder, model, capfd):
  """The files outside `private/`, the terminal less its clocks, and the notices."""
  rows = [
    {"id": f"{MARK}{i % 40}", "prompt": MARK, "completion": text}
    for i, text in enumerate(completions)
  ]
  folder.mkdir()
  (folder / "notes.jsonl").write_text("\n".join(map(json.dumps, rows)))
  config = tiny_config(model, **SETTINGS, **{"train.diagnostics": True, "lora.rank": 2})
  with (
    pytest.MonkeyPatch.context() as patch,
    warnings.catch_warnings(record=True) as seen,
  ):
    warnings.simplefilter("always", Notice)
    patch.chdir(folder)
    training.train(config, "run")
  public = {
    p: c for p, c in contents(folder / "run").items() if p.parts[0] != "private"
  }
  lines = re.split(r"[\r\n]", "".join(capfd.readouterr()))
  said = [line for line in lines if line.strip() and " left" not in line]
  return public, said, [str(notice.message) for notice in seen]


def test_only_the_weights_and_the_notices_depend_on_the_records(
  tiny_gpt2, tmp_path, capfd, monkeypatch
):
  """Two files with only their number of people in common."""
  drawn, draw = [], randomness.os_secret
  monkeypatch.setattr(
    randomness, "os_secret", lambda: drawn.append(draw()) or drawn[-1]
  )
  short, said, _ = run_on(["rest"] * 40, tmp_path / "a", tiny_gpt2, capfd)
  long, also_said, notices = run_on(
    [f"{MARK} " * 20, "", "rest"] * 150, tmp_path / "b", tiny_gpt2, capfd
  )
  assert said == also_said
  assert any("were cut" in notice for notice in notices)
  assert short.keys() == long.keys()
  assert [p.name for p in long if long[p] != short[p]] == ["adapter_model.safetensors"]

  private = tmp_path / "b" / "run" / "private"
  hidden = [MARK, read_json(private / "split.json")["secret"]]
  hidden += read_json(private / "checkpoints/6/notes.json")["fingerprints"].values()
  hidden += [form % s.max() for s in drawn for form in ("%d", "%x")]
  needles = [x.encode() for x in hidden] + [s.tobytes() for s in drawn]
  shown = b"".join(long.values()) + "".join(also_said + notices).encode()
  assert [x for x in needles if x in shown] == []
  assert any(x in b"".join(contents(private).values()) for x in needles)


@pytest.mark.parametrize(
  ("name", "content"),
  [
    ("no_header.csv", f"{MARK},{MARK} cough\n{MARK},rest\n"),
    ("twice.csv", f"{MARK},{MARK}\na,b\n"),
    ("ragged.csv", f"prompt,completion\n{MARK},a,{MARK}\n"),
    ("quote.csv", f'prompt,completion\n{MARK},"{MARK}\n'),
    ("nul.csv", f"prompt,completion\n{MARK}\0,\0{MARK}\0\n"),
    ("torn.jsonl", f'{{"prompt": "{MARK}", "completion": {MARK}}}\n'),
    ("keys.jsonl", f'{{"{MARK}": "{MARK}"}}\n'),
    ("same_keys.jsonl", f'{{"{MARK}": 1, "{MARK}": 2, "text": "a"}}\n'),
    ("nested.jsonl", f'{{"prompt": ["{MARK}"], "completion": "{MARK}"}}\n'),
    ("role.jsonl", f'{{"messages": [{{"role": "{MARK}", "content": "{MARK}"}}]}}\n'),
    ("strings.json", f'["{MARK}", "{MARK}"]'),
    ("text.parquet", MARK * 9),
  ],
)
def test_no_error_quotes_a_record(name, content, tiny_gpt2, tmp_path, capfd):
  (tmp_path / name).write_text(content)
  flags = [f"--config.model.name={tiny_gpt2}", f"--config.data.train={tmp_path / name}"]
  assert (
    cli.main(["train", "--config=finetune", *flags, f"--workdir={tmp_path}/r"]) == 2
  )
  shown = "".join(capfd.readouterr())
  assert name in shown
  assert MARK not in shown


class Touch:
  """Unpickling this creates a file."""

  def __init__(self, path):
    self.path = path

  def __reduce__(self):
    return type(self.path).touch, (self.path,)


def test_no_file_of_a_model_runs_code(tiny_gpt2, tmp_path):
  folder, ran = shutil.copytree(tiny_gpt2, tmp_path / "model"), tmp_path / "ran"
  (folder / "custom.py").write_text(f"open({str(ran)!r}, 'w')")
  config = read_json(folder / "config.json") | {"auto_map": {"AutoModel": "custom.X"}}
  (folder / "config.json").write_text(json.dumps(config))
  with pytest.raises(dpgeo.UsageError, match="auto_map"):
    models.load_pretrained(folder)

  shutil.copy(tiny_gpt2 / "config.json", folder)
  for name in ("model.safetensors", "pytorch_model.bin"):
    for old in folder.glob("*.safetensors"):
      old.unlink()
    (folder / name).write_bytes(pickle.dumps(Touch(ran)))
    with pytest.raises(dpgeo.UsageError, match="safetensors"):
      models.load_pretrained(folder)
  assert not ran.exists()
  pickle.loads((folder / "pytorch_model.bin").read_bytes())
  assert ran.exists()


def test_no_file_of_a_checkpoint_runs_code(tmp_path):
  """Whoever can replace a file can mend its digest, so this goes past that check."""
  from dpgeo.training.checkpoints import Checkpoints

  state, ran = {"w": np.ones(3)}, tmp_path / "ran"
  checkpoints = Checkpoints(tmp_path / "checkpoints")
  checkpoints.save(0, state, {})
  refused = 0
  for path, whole in contents(tmp_path).items():
    (tmp_path / path).write_bytes(pickle.dumps(Touch(ran)))
    try:
      checkpoints.notes(0)
      checkpoints.restore(0, state)
    except dpgeo.UsageError:
      refused += 1
    (tmp_path / path).write_bytes(whole)
  assert refused >= 3
  assert not ran.exists()
