"""LAMB's trust ratio, for parameters whose layers may be stacked."""

import jax
import optax
from jaxtyping import Array

from dpgeo.transforms.adapters import required
from dpgeo.trees import Tree, widen


def scale_by_layer_trust_ratio() -> optax.GradientTransformation:
  """u ← u·‖W‖/‖u‖, as Optax has it, but for each layer of a stacked matrix apart."""
  link = optax.scale_by_trust_ratio()

  def scale(u: Array, w: Array) -> Tree:
    if u.ndim > 2:
      return jax.vmap(scale)(u, w)
    return link.update(u, optax.EmptyState(), widen(w))[0]

  return optax.stateless(
    lambda updates, params: jax.tree.map(scale, updates, required(params))
  )
