"""Batched, jitted generation with a cache of keys and values."""

import dataclasses
import functools
import math
import secrets
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Key

from dpgeo import checks, processes
from dpgeo.models import sharding
from dpgeo.models.decoder import Decoder
from dpgeo.models.searches import Beams, Limits, Sampling
from dpgeo.trees import Tree


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decoding:
  """How to decode. The default is greedy.

  Attributes:
    max_new_tokens: the most tokens to add. The model's context may allow fewer.
    temperature: above zero, tokens are sampled.
    top_k: sample among so many of the likeliest tokens; 0 for all.
    top_p: sample among the likeliest tokens that hold this share of the probability.
    beams: above one, the width of a beam search.
    length_penalty: beam search ranks its results by log p / length^length_penalty.
  """

  max_new_tokens: int = 128
  temperature: float = 0.0
  top_k: int = 0
  top_p: float = 1.0
  beams: int = 1
  length_penalty: float = 1.0

  def __post_init__(self) -> None:
    checks.integer("max_new_tokens", self.max_new_tokens)
    checks.number("temperature", self.temperature, 0, ends="[)")
    checks.integer("top_k", self.top_k, minimum=0)
    checks.number("top_p", self.top_p, 0, 1, ends="(]")
    checks.integer("beams", self.beams)
    checks.number("length_penalty", self.length_penalty, -math.inf)
    if self.temperature and self.beams > 1:
      raise checks.UsageError(
        f"temperature={self.temperature} samples, but beams={self.beams} searches. "
        "Set one of them."
      )
    if not self.temperature and (self.top_k or self.top_p < 1):
      raise checks.UsageError(
        "top_k and top_p apply to sampling, but temperature=0 is greedy. Set a "
        "temperature, such as 1."
      )


def generate(
  model: Decoder,
  prompts: Sequence[Sequence[int]],
  decoding: Decoding | None = None,
  *,
  stops: Sequence[int] = (),
  key: Array | None = None,
  batch_size: int = 16,
) -> list[list[int]]:
  """The tokens that follow each prompt, up to and including a stop token.

  Args:
    model: the decoder.
    prompts: sequences of token ids, of any lengths.
    decoding: how to decode.
    stops: the tokens that end a text.
    key: makes sampling repeatable, whatever the batch size.
    batch_size: how many prompts are decoded at once.
  """
  decoding, context = decoding or Decoding(), model.config.max_length
  size = min(checks.integer("batch_size", batch_size), max(len(prompts), 1))
  size += -size % sharding.record_shards(model.mesh)
  for i, prompt in enumerate(prompts, 1):
    if not 0 < len(prompt) < context:
      raise checks.UsageError(
        f"Prompt {i} has {len(prompt):,} tokens, and the model's context {context:,}. "
        f"Give it between 1 and {context - 1:,}."
      )
  decoding = dataclasses.replace(
    decoding, max_new_tokens=min(decoding.max_new_tokens, context)
  )
  if key is None and model.mesh:  # The processes of a mesh must sample alike.
    key = jax.random.key(processes.on_first(lambda: secrets.randbits(31)))
  key = jax.random.key(secrets.randbits(31)) if key is None else key

  results: list[list[int]] = [[] for _ in prompts]
  order = sorted(range(len(prompts)), key=lambda i: len(prompts[i]))
  for start in range(0, len(order), size):
    # One batch size and a few widths keep compilations few.
    rows = np.resize(order[start : start + size], size)
    lengths = np.array([len(prompts[i]) for i in rows], np.int32)
    width = min(max(32, 1 << int(lengths.max() - 1).bit_length()), context)
    ids = np.zeros((size, width), np.int32)
    for row, i in enumerate(rows):
      ids[row, : lengths[row]] = prompts[i]
    found = _decode(model, ids, lengths, rows, np.array(stops, np.int32), key, decoding)
    for i, tokens, length in zip(rows, *jax.device_get(found), strict=True):
      results[i] = tokens[:length].tolist()
  return results


@functools.partial(jax.jit, static_argnames="decoding")
def _decode(
  model: Decoder,
  ids: Int[Array, "batch width"],
  lengths: Int[Array, " batch"],
  numbers: Int[Array, " batch"],
  stops: Int[Array, " stops"],
  key: Key[Array, ""],
  decoding: Decoding,
) -> tuple[Int[Array, "batch new"], Int[Array, " batch"]]:
  d, new = decoding, decoding.max_new_tokens
  ids, lengths, numbers = sharding.by_records((ids, lengths, numbers), model.mesh)
  keys = jax.vmap(jax.random.fold_in, (None, 0))(key, numbers)

  def begin(ids: Array, length: Array, key: Array) -> Tree:
    # The padding's slots lie ahead of the prompt, and are overwritten before use.
    x, cache = model.read(ids, 0, model.empty_cache(len(ids) + new))
    logits = model.logits(x[length - 1][None])[0]
    search = Beams.start(new, d.beams) if d.beams > 1 else Sampling.start(new, key)
    copies = jax.tree.map(lambda a: jnp.repeat(a[None], d.beams, 0), (logits, cache))
    return search, *copies

  def advance(
    step: Array, length: Array, search: Any, logits: Array, cache: Tree
  ) -> Tree:
    limits = Limits(stops, jnp.minimum(new, model.config.max_length - length))
    if d.beams > 1:
      search, (parents, tokens) = search.advance(
        logits, step, limits, length_penalty=d.length_penalty
      )
      cache = jax.tree.map(lambda a: a[parents], cache)
    else:
      search, tokens = search.advance(
        logits, step, limits, temperature=d.temperature, top_k=d.top_k, top_p=d.top_p
      )
    x, cache = jax.vmap(model.read, (0, None, 0))(tokens[:, None], length + step, cache)
    return search, model.logits(x[:, 0]), cache

  # One loop for the batch: under vmap, a loop would copy the cache at every step.
  def body(carry: tuple[Array, Tree]) -> tuple[Array, Tree]:
    step, states = carry
    return step + 1, jax.vmap(functools.partial(advance, step))(lengths, *states)

  _, (search, _, _) = jax.lax.while_loop(
    lambda carry: (carry[0] < new) & ~carry[1][0].done.all(),
    body,
    (jnp.int32(0), jax.vmap(begin)(ids, lengths, keys)),
  )
  return sharding.replicated((search.tokens, search.length), model.mesh)
