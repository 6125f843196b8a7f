"""Negative log-likelihood of the target tokens, in nats."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, Float

from dpgeo.data.tokens import Corpus, Tokens, padded_length
from dpgeo.models.decoder import Decoder


def summed_nll(
  model: Decoder, example: Tokens, rngs: nnx.Rngs | None = None
) -> Float[Array, ""]:
  """One sequence's NLL, summed over its targets."""
  ids = jnp.asarray(example.ids)
  nll = optax.softmax_cross_entropy_with_integer_labels(
    model(ids[:-1], rngs=rngs), ids[1:]
  )
  return jnp.sum(jnp.where(example.is_target[1:], nll, 0))


def example_loss(
  model: Decoder, example: Tokens, rngs: nnx.Rngs | None = None
) -> Float[Array, ""]:
  """One sequence's mean NLL over its own targets, or zero if it has none."""
  return summed_nll(model, example, rngs) / jnp.maximum(example.is_target[1:].sum(), 1)


def held_out_nll(model: Decoder, corpus: Corpus, batch_size: int) -> float:
  """The NLL of all the targets in `corpus`, per target token."""
  total, size = 0.0, min(batch_size, len(corpus))
  numbers = np.flatnonzero(corpus.lengths)
  padded = padded_length(corpus.lengths[numbers], corpus.max_length)
  for length in np.unique(padded):
    alike = numbers[padded == length]
    for batch in np.pad(alike, (0, -len(alike) % size)).reshape(-1, size):
      total += float(_batch_nll(model, corpus.take(batch).cut(length)))
  return total / int(corpus.tokens.is_target.sum())


@jax.jit
def _batch_nll(model: Decoder, batch: Tokens) -> Float[Array, ""]:
  return jax.vmap(summed_nll, (None, 0))(model, batch).sum()
