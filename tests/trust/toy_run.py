"""The toy run in stored/, which every later dpgeo must open. Never write it again.

For a new format, add a folder: python -m tests.trust.toy_run tests/trust/stored/NUMBER

`finished` is a whole run without its `private/`, and `broken` is that run at step 2.
The model and the records come from whole numbers, and so are the same everywhere.
"""

import contextlib
import json
import math
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy

from dpgeo import training
from dpgeo.training import checkpoints
from dpgeo.training.checkpoints import Checkpoints

WORDS = ["<end>", "cough", "fever", "rash", "rest", "fluids", "cream", "and"]
SETTINGS = {
  "model.name": "model",
  "data.task": "",
  "data.train": "notes.csv",
  "data.eval_share": 0.2,
  "data.max_length": 8,
  "optimizer.name": "prism",
  "optimizer.learning_rate": 0.05,
  "lora.rank": 1,
  "lora.targets": "up",
  "privacy.lot_size": 8,
  "train.steps": 4,
  "train.checkpoint_every": 2,
}


def write_inputs():
  """In the current folder. Returns the config."""
  Path("model").mkdir()
  sizes = {"vocab_size": 8, "n_positions": 8, "n_embd": 4, "n_head": 1, "n_layer": 1}
  tokenizer = {
    "pre_tokenizer": {"type": "WhitespaceSplit"},
    "added_tokens": [
      {"id": 0, "content": "<end>", "special": True}
      | dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    ],
    "model": {
      "type": "WordLevel",
      "vocab": {word: i for i, word in enumerate(WORDS)},
      "unk_token": "and",
    },
  }
  Path("model/tokenizer.json").write_text(json.dumps(tokenizer))
  Path("model/config.json").write_text(
    json.dumps({"model_type": "gpt2", "eos_token_id": 0, **sizes})
  )
  shapes = {"wte.weight": (8, 4), "wpe.weight": (8, 4)}
  for name, shape in {
    "ln_f": (4,),
    "h.0.ln_1": (4,),
    "h.0.ln_2": (4,),
    "h.0.attn.c_attn": (4, 12),
    "h.0.attn.c_proj": (4, 4),
    "h.0.mlp.c_fc": (4, 16),
    "h.0.mlp.c_proj": (16, 4),
  }.items():
    shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
  tensors = {
    name: ((np.arange(math.prod(shape)) + i) ** 3 % 31 / 16 - 1)
    .astype("f")
    .reshape(shape)
    for i, (name, shape) in enumerate(shapes.items())
  }
  safetensors.numpy.save_file(tensors, "model/model.safetensors")
  rows = (f"{WORDS[1 + i % 3]},{WORDS[4 + i % 3]}\n" for i in range(50))
  Path("notes.csv").write_text("prompt,completion\n" + "".join(rows))
  config = training.default_config()
  config.update_from_flattened_dict(SETTINGS)
  return config


def redo_digests(folder):
  (folder / "digests.json").write_text(
    json.dumps(checkpoints._digests(folder), indent=2)
  )


def main(target):
  save = Checkpoints.save

  def save_and_copy(self, step, *arguments):
    save(self, step, *arguments)
    if step == 2:
      shutil.copytree(
        "run", target / "broken", ignore=shutil.ignore_patterns("0", "lock")
      )

  Checkpoints.save = save_and_copy
  with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
    training.train(write_inputs(), "run")
    left_out = shutil.ignore_patterns("private", "curves.png")
    shutil.copytree("run", target / "finished", ignore=left_out)
    here = os.fsencode(Path.cwd()) + b"/"
  for path in filter(Path.is_file, target.rglob("*")):  # Paths become relative.
    path.write_bytes(path.read_bytes().replace(here, b""))
  redo_digests(target / "broken/private/checkpoints/2")


if __name__ == "__main__":
  main(Path(sys.argv[1]).resolve())
