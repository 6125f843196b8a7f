"""One decoder-only transformer, of which every model family is a configuration.

It is written for one sequence, like the loss of one example; `vmap` supplies batches.
Attention is causal, so padding on the right changes nothing before it.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from dpgeo import checks
from dpgeo.models.config import DecoderConfig
from dpgeo.models.layers import Embedding, Linear, Norm, contract, rotate, soft_cap

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
  "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
  "gelu": functools.partial(jax.nn.gelu, approximate=False),
  "relu": jax.nn.relu,
  "silu": jax.nn.silu,
}

_Stream = Float[Array, "T width"]


class Attention(nnx.Module):
  """Causal attention, with groups of query heads that share keys and values."""

  def __init__(
    self, config: DecoderConfig, window: int | None, dtype: DTypeLike, rngs: nnx.Rngs
  ) -> None:
    self.config, self.window, self.dtype = config, window, dtype
    linear = functools.partial(Linear, bias=config.bias, dtype=dtype, rngs=rngs)
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    if config.fused_qkv:
      self.qkv = linear(config.width, queries + 2 * keys)
    else:
      self.q = linear(config.width, queries)
      self.k = linear(config.width, keys)
      self.v = linear(config.width, keys)
    self.out = linear(queries, config.width)

  def __call__(self, x: _Stream, rngs: nnx.Rngs | None) -> _Stream:
    c, length = self.config, len(x)
    if c.fused_qkv:
      ends = c.heads * c.head_dim, (c.heads + c.kv_heads) * c.head_dim
      parts = jnp.split(self.qkv(x, rngs), ends, axis=-1)
    else:
      parts = [projection(x, rngs) for projection in (self.q, self.k, self.v)]
    q, k, v = (part.reshape(length, -1, c.head_dim) for part in parts)
    if c.rope_theta is not None:
      q, k = rotate(q, c.rope_theta), rotate(k, c.rope_theta)

    q = q.reshape(length, c.kv_heads, -1, c.head_dim)
    scores = contract("thgd,shd->hgts", q, k, self.dtype, jnp.float32)
    scores = soft_cap(scores * (c.attention_scale or c.head_dim**-0.5), c.attention_cap)
    distance = jnp.arange(length)[:, None] - jnp.arange(length)[None, :]
    visible = (distance >= 0) & (distance < (self.window or length))
    weights = jax.nn.softmax(jnp.where(visible[None, None], scores, -jnp.inf))
    mixed = contract("hgts,shd->thgd", weights, v, self.dtype)
    return self.out(mixed.reshape(length, -1), rngs)


class Mlp(nnx.Module):
  """down(f(up(x))), or with a gate, down(f(gate(x))·up(x))."""

  def __init__(self, config: DecoderConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
    self.activation = config.activation
    linear = functools.partial(Linear, bias=config.bias, dtype=dtype, rngs=rngs)
    self.gate = linear(config.width, config.mlp_width) if config.gated_mlp else None
    self.up = linear(config.width, config.mlp_width)
    self.down = linear(config.mlp_width, config.width)

  def __call__(self, x: _Stream, rngs: nnx.Rngs | None) -> _Stream:
    f, up = _ACTIVATIONS[self.activation], self.up(x, rngs)
    return self.down(f(up) if self.gate is None else f(self.gate(x, rngs)) * up, rngs)


class Block(nnx.Module):
  """Attention and then an MLP, each normalised and added to the float32 stream."""

  def __init__(
    self, config: DecoderConfig, window: int | None, dtype: DTypeLike, rngs: nnx.Rngs
  ) -> None:
    self.attention_norm = Norm(config)
    self.attention = Attention(config, window, dtype, rngs)
    self.attention_post_norm = Norm(config) if config.post_norms else None
    self.mlp_norm = Norm(config)
    self.mlp = Mlp(config, dtype, rngs)
    self.mlp_post_norm = Norm(config) if config.post_norms else None

  def __call__(self, x: _Stream, rngs: nnx.Rngs | None) -> _Stream:
    for norm, layer, post_norm in (
      (self.attention_norm, self.attention, self.attention_post_norm),
      (self.mlp_norm, self.mlp, self.mlp_post_norm),
    ):
      y = layer(norm(x), rngs)
      x += y if post_norm is None else post_norm(y)
    return x


class Decoder(nnx.Module):
  """Maps one sequence of tokens to the float32 logits of each next token.

  Args:
    config: the architecture.
    dtype: the type in which matrix products run. Weights are cast to it on use.
    rngs: draws the random weights.
  """

  def __init__(
    self, config: DecoderConfig, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs
  ) -> None:
    self.config, self.dtype = config, dtype
    table = functools.partial(Embedding, width=config.width, rngs=rngs)
    self.embedding = table(config.vocab_size)
    learned = config.rope_theta is None
    self.position_embedding = table(config.max_length) if learned else None
    windows = config.windows or (None,) * config.layers
    self.blocks = nnx.List([Block(config, w, dtype, rngs) for w in windows])
    self.final_norm = Norm(config)
    self.head = None if config.tied_head else table(config.vocab_size)

  def __call__(
    self, tokens: Int[Array, " T"], *, rngs: nnx.Rngs | None = None
  ) -> Float[Array, "T vocab"]:
    """The logits. With `rngs`, adapters apply their dropout."""
    if tokens.ndim != 1 or len(tokens) > self.config.max_length:
      raise checks.UsageError(
        f"tokens has shape {tokens.shape}. Pass one sequence of at most "
        f"{self.config.max_length} tokens, and use jax.vmap for a batch."
      )
    x = self.embedding(tokens) * self.config.embedding_scale
    if self.position_embedding is not None:
      x += self.position_embedding(jnp.arange(len(tokens)))
    for block in self.blocks:
      x = block(x, rngs)
    head = (self.head or self.embedding).table[...]
    # GPT-2's logits sit near −100, where bfloat16 has steps of 0.5.
    logits = contract("td,vd->tv", self.final_norm(x), head, self.dtype, jnp.float32)
    return soft_cap(logits, self.config.logit_cap)
