"""A run's transformer: how it is loaded and adapted, and which part is trained."""

from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from dpgeo import files, processes
from dpgeo.models import hub, pretrained
from dpgeo.models.lora import LoRAStart, add_lora
from dpgeo.settings.schema import Settings
from dpgeo.trees import Tree


class Base(NamedTuple):
  """The part of a model that training leaves alone."""

  graph: nnx.GraphDef
  weights: Tree

  def merge(self, params: Tree, lora_start: Tree) -> Any:
    """The whole model."""
    if are_adapters(params):
      params = _unstack(params)
    return nnx.merge(self.graph, params, lora_start, self.weights)


def loading(settings: Settings) -> dict[str, Any]:
  """The arguments with which the model is loaded."""
  dtype = pretrained.named_dtype(settings.model.dtype)
  return {
    "dtype": dtype,
    "weight_dtype": dtype if settings.rank else jnp.float32,
    "ignore_options": settings.model.ignore_options.replace(",", " ").split(),
  }


def adapt(settings: Settings, model: nnx.Module) -> None:
  """Adds the adapters, if there are to be any."""
  if rank := settings.rank:
    add_lora(
      model,
      rank,
      targets=settings.lora.targets or None,
      alpha=settings.lora.alpha,
      dropout=settings.lora.dropout,
      start=settings.lora.start,
      start_scale=settings.lora.start_scale or 1.0,
      rngs=nnx.Rngs(settings.seed),
    )


def share_adapters(model: nnx.Module) -> None:
  """Gives all processes the first one's. On another host an SVD may differ in signs."""
  adapters = nnx.state(model, (nnx.LoRAParam, LoRAStart))
  nnx.update(model, processes.from_first(adapters))


def blank(settings: Settings, outlined: Any) -> Any:
  """A model with zeros for its weights, and its adapters, to be traced or timed."""
  zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), outlined)
  adapt(settings, zeros)
  return zeros


def trained_bytes(settings: Settings, outlined: Any) -> int:
  """Of the weights that will be trained, on one device. None of them is made."""
  plain = settings.replace({"lora.start": "zero"})
  params = jax.eval_shape(lambda: split(blank(plain, outlined))[0])
  return 4 * sum(x.size for x in jax.tree.leaves(params)) // settings.mesh.fsdp


def split(model: nnx.Module) -> tuple[Tree, Tree, Base]:
  """Its adapters if it has any, or else all weights; their start; and the rest."""
  adapted = bool(jax.tree.leaves(nnx.state(model, nnx.LoRAParam)))
  trained = nnx.LoRAParam if adapted else nnx.Param
  graph, params, *others = nnx.split(model, trained, LoRAStart, ...)
  lora_start, weights = others
  return _stack(params) if adapted else params, lora_start, Base(graph, weights)


def are_adapters(params: Tree) -> bool:
  """Whether `split` gave adapters as the trained weights."""
  return not isinstance(params, nnx.State)


def _stack(factors: nnx.State) -> Tree:
  """The blocks' factors along a leading axis. Few leaves compile several times sooner.

  Whole weights stay apart, since one-pass clipping does not see through a slice.
  """
  blocks = [block for _, block in sorted(nnx.to_pure_dict(factors)["blocks"].items())]
  return jax.tree.map(lambda *layers: jnp.stack(layers), *blocks)


def _unstack(stacked: Tree) -> nnx.State:
  leaves, structure = jax.tree.flatten(stacked)
  layers = zip(*map(jnp.unstack, leaves), strict=True)
  blocks = [jax.tree.unflatten(structure, map(nnx.LoRAParam, x)) for x in layers]
  return nnx.State({"blocks": dict(enumerate(blocks))})


def fingerprint(folder: Path) -> str:
  """Of a model's config and weights."""
  return files.joint_sha256([folder / "config.json", *hub.weight_files(folder)])
