"""Pretrains a small GPT-2 on GLUE's sentences, without privacy, in a few CPU minutes.

    python benchmarks/small_model.py DATA_DIR FOLDER

It is quick enough to compare methods over many runs. Neither it nor its tokenizer sees
E2E, on which it is then fine-tuned.
"""

import csv
import json
import lzma
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
import tokenizers
from flax import nnx

from dpgeo import models
from dpgeo.models.pretrained import family_of

CONFIG: dict = {
  "model_type": "gpt2",
  "vocab_size": 1024,
  "n_positions": 64,
  "n_embd": 96,
  "n_head": 4,
  "n_layer": 2,
  "bos_token_id": 0,
  "eos_token_id": 0,
}
STEPS, BATCH = 3000, 32


def sentences(data_dir: str) -> list[str]:
  found = set()
  for path in Path(data_dir, "glue").glob("*/*.tsv.xz"):
    with lzma.open(path, "rt", encoding="utf-8-sig") as file:
      for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE):
        found |= {v for k, v in row.items() if k.startswith("sentence") and v}
  return sorted(found)


def pretrain(stream: np.ndarray) -> models.Decoder:
  model = models.Decoder(family_of(CONFIG).read_config(CONFIG, ()), rngs=nnx.Rngs(0))
  rate = optax.warmup_cosine_decay_schedule(0, 6e-3, STEPS // 20, STEPS)
  tx = optax.chain(optax.clip_by_global_norm(1), optax.adamw(rate, b2=0.98))

  def loss(model: models.Decoder, ids: jax.Array) -> jax.Array:
    logits = jax.vmap(model)(ids[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()

  @jax.jit
  def step(model: models.Decoder, state: optax.OptState, ids: jax.Array) -> tuple:
    value, grads = jax.value_and_grad(loss)(model, ids)
    updates, state = tx.update(grads, state, model)
    return optax.apply_updates(model, updates), state, value

  state, rng = tx.init(model), np.random.default_rng(0)
  window = np.arange(CONFIG["n_positions"] + 1)
  starts = np.flatnonzero(stream[: -len(window)] == 0)
  for i in range(1, STEPS + 1):
    ids = stream[rng.choice(starts, (BATCH, 1)) + window]
    model, state, value = step(model, state, ids)
    if i % 250 == 0:
      print(f"Step {i}: NLL {value:.3f}", flush=True)
  return model


def main(data_dir: str, folder: str) -> None:
  texts = sentences(data_dir)
  np.random.default_rng(0).shuffle(texts)
  tokenizer = tokenizers.ByteLevelBPETokenizer()
  tokenizer.train_from_iterator(
    texts, CONFIG["vocab_size"], special_tokens=["<|endoftext|>"], show_progress=False
  )
  stream = np.concatenate([[0, *tokenizer.encode(text).ids] for text in texts])
  print(f"{len(texts):,} sentences, {len(stream):,} tokens", flush=True)
  with tempfile.TemporaryDirectory() as source:
    tokenizer.save(f"{source}/tokenizer.json")
    Path(source, "config.json").write_text(json.dumps(CONFIG))
    trained = models.Pretrained(folder, Path(source), CONFIG, pretrain(stream))
    models.save_pretrained(trained, folder)


if __name__ == "__main__":
  main(*sys.argv[1:])
