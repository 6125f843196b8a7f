"""Negative log-likelihood of the target tokens, in nats.

Logits are the largest arrays in a step, and the head is up to half of a small model's
work. So they are computed only where there is a target.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from dpgeo.data import buckets
from dpgeo.data.tokens import Corpus, Tokens
from dpgeo.evaluation.frozen_head import nll_and_gradient, rows_at_once, targets_first
from dpgeo.models import sharding
from dpgeo.models.decoder import Decoder

_LARGE_VOCABULARY = 100_000
_MANY_RECORDS = 2000  # From here, less padding repays more compilations.


def example_loss(
  model: Decoder,
  example: Tokens,
  rngs: nnx.Rngs | None = None,
  *,
  most_targets: int | None = None,
  frozen_head: bool = False,
  remat: bool = False,
) -> Float[Array, ""]:
  """One sequence's mean NLL over its own targets, or zero if it has none.

  Args:
    model: the decoder.
    example: the sequence.
    rngs: turns dropout on.
    most_targets: a bound on the number of targets. Logits get only so many rows.
    frozen_head: gives the final norm and the head no gradient. Logits then exist for
      only a few rows at a time, however many targets there are.
    remat: recomputes each block in the backward pass, to save memory.
  """
  x, labels, is_target = _read(model, example, rngs, remat)
  count = jnp.maximum(is_target.sum(), 1)
  if frozen_head:
    return _streamed_nll(model, x, labels, is_target) / count
  if most_targets is not None and most_targets < len(x):
    rows = targets_first(is_target)[:most_targets]
    x, labels, is_target = x[rows], labels[rows], is_target[rows]
  narrow = jnp.dtype(model.dtype) == jnp.bfloat16
  if narrow and model.config.vocab_size > _LARGE_VOCABULARY:
    return _chunked_nll(model, x, labels, is_target) / count
  return _nll(model, x, labels, is_target) / count


def held_out_nll(
  model: Decoder,
  corpus: Corpus,
  batch_size: int,
  progress: Callable[[int], object] | None = None,
) -> float:
  """The NLL of all the targets in `corpus`, per target token.

  `progress` is called after each batch, with the number of its records.
  """
  most = buckets.MANY if len(corpus) >= _MANY_RECORDS else buckets.FEW
  size, ladder = (
    min(batch_size, len(corpus)),
    buckets.ladder(corpus.max_length, 1, most),
  )
  size += -size % sharding.record_shards(model.mesh)
  order = np.argsort(corpus.lengths, kind="stable")
  order = order[corpus.lengths[order] > 0]
  sums = []
  for batch in np.pad(order, (-len(order) % size, 0)).reshape(-1, size):
    bucket = ladder[buckets.first_fit(ladder, int(corpus.lengths[batch[-1]]), 0)]
    sums.append(_batch_nll(model, corpus.take(batch).cut(bucket.length)))
    if progress:
      sums[-1].block_until_ready()
      progress(int(np.count_nonzero(batch)))
  return sum(map(float, sums)) / int(corpus.tokens.is_target.sum())


@jax.jit
def _batch_nll(model: Decoder, batch: Tokens) -> Float[Array, ""]:
  batch = sharding.by_records(batch, model.mesh)
  return jax.vmap(lambda e: _streamed_nll(model, *_read(model, e)))(batch).sum()


def _read(
  model: Decoder, example: Tokens, rngs: nnx.Rngs | None = None, remat: bool = False
) -> tuple[Float[Array, "T width"], Int[Array, " T"], Bool[Array, " T"]]:
  """The last layer's outputs, each with the token that it should predict."""
  ids, is_target = map(jnp.asarray, example)
  return model.read(ids[:-1], rngs=rngs, remat=remat)[0], ids[1:], is_target[1:]


def _nll(
  model: Decoder,
  x: Float[Array, "T width"],
  labels: Int[Array, " T"],
  is_target: Bool[Array, " T"],
) -> Float[Array, ""]:
  return _cross_entropy(model.logits(x), labels, is_target)


def _cross_entropy(
  logits: Float[Array, "T vocab"],
  labels: Int[Array, " T"],
  is_target: Bool[Array, " T"],
) -> Float[Array, ""]:
  nll = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
  return jnp.sum(jnp.where(is_target, nll, 0))


def _chunked_nll(
  model: Decoder,
  x: Float[Array, "T width"],
  labels: Int[Array, " T"],
  is_target: Bool[Array, " T"],
) -> Float[Array, ""]:
  """`_nll`, with float32 logits for a few rows at a time.

  The head's gradient needs that of all the scores, which is kept in the compute type.
  """
  head, fixed = model.frozen(), jax.lax.stop_gradient(x)
  scores, size = model.scores(x), min(len(x), rows_at_once())

  def add(i: Int[Array, ""], total: tuple[Array, Array]) -> tuple[Array, Array]:
    start = jnp.minimum(i * size, len(x) - size)  # The last chunk may overlap.
    rows = start + jnp.arange(size)

    def nll(scores: Array, counted: Array) -> Array:
      return _cross_entropy(head.capped(scores), labels[rows], counted)

    chunk = head.scores(fixed[rows])
    gradient = jax.grad(nll)(chunk, is_target[rows]).astype(model.dtype)
    return (
      total[0] + nll(chunk, is_target[rows] & (rows >= i * size)),
      jax.lax.dynamic_update_slice_in_dim(total[1], gradient, start, 0),
    )

  zeros = jnp.float32(0), jnp.zeros(scores.shape, model.dtype)
  return _with_gradient(scores, *jax.lax.fori_loop(0, -(-len(x) // size), add, zeros))


def _streamed_nll(
  model: Decoder,
  x: Float[Array, "T width"],
  labels: Int[Array, " T"],
  is_target: Bool[Array, " T"],
) -> Float[Array, ""]:
  """`_nll`, a few targets at a time, with a gradient for `x` alone."""
  values, gradient = nll_and_gradient(model, x, labels, is_target)
  return _with_gradient(x, values.sum(), gradient)


@jax.custom_jvp
def _with_gradient(x: Array, value: Float[Array, ""], gradient: Array) -> Array:
  """`value`, as a function of `x`. Where none is taken, XLA drops the gradient."""
  return value


@_with_gradient.defjvp
def _with_gradient_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
  _, value, gradient = primals
  return value, jnp.sum(gradient * tangents[0])
