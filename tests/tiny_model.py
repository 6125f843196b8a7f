"""Writes a small random GPT-2 in Hugging Face's format, without torch or a network.

python tests/tiny_model.py FOLDER
"""

import json
import sys
from pathlib import Path

import numpy as np
import safetensors.numpy
import tokenizers

from dpgeo.data import clinic

VOCAB, WIDTH = 400, 32


def write_tiny_gpt2(folder, layers=1, positions=128):
  folder = Path(folder)
  folder.mkdir(exist_ok=True)
  tokenizer = tokenizers.ByteLevelBPETokenizer()
  tokenizer.train_from_iterator(
    [" ".join(pair) for pair in clinic.load("eval").rows],
    vocab_size=VOCAB,
    special_tokens=["<|endoftext|>"],
    show_progress=False,
  )
  tokenizer.save(str(folder / "tokenizer.json"))
  config = {
    "model_type": "gpt2",
    "vocab_size": VOCAB,
    "n_positions": positions,
    "n_embd": WIDTH,
    "n_head": 4,
    "n_layer": layers,
    "bos_token_id": 0,
    "eos_token_id": 0,
  }
  (folder / "config.json").write_text(json.dumps(config))

  shapes = {"ln_f": (WIDTH,)}
  for i in range(layers):
    shapes |= {
      f"h.{i}.ln_1": (WIDTH,),
      f"h.{i}.ln_2": (WIDTH,),
      f"h.{i}.attn.c_attn": (WIDTH, 3 * WIDTH),
      f"h.{i}.attn.c_proj": (WIDTH, WIDTH),
      f"h.{i}.mlp.c_fc": (WIDTH, 4 * WIDTH),
      f"h.{i}.mlp.c_proj": (4 * WIDTH, WIDTH),
    }
  rng = np.random.default_rng(0)
  tensors = {
    "wte.weight": rng.normal(0, 0.2, (VOCAB, WIDTH)),
    "wpe.weight": rng.normal(0, 0.1, (positions, WIDTH)),
  }
  for name, shape in shapes.items():
    tensors[f"{name}.weight"] = rng.normal(len(shape) == 1, 0.1, shape)
    tensors[f"{name}.bias"] = rng.normal(0, 0.1, shape[-1])
  tensors = {name: x.astype(np.float32) for name, x in tensors.items()}
  safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
  return folder


if __name__ == "__main__":
  write_tiny_gpt2(sys.argv[1])
