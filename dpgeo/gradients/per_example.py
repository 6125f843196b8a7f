"""One example's gradient, with each leaf in the cheaper of two forms."""

import math
from collections.abc import Callable

import jax
from jaxtyping import Array, Float

from dpgeo.gradients import patterns
from dpgeo.gradients.program import Program
from dpgeo.privacy.clipping import Dense, ExampleGradients
from dpgeo.privacy.rule import ClipRule
from dpgeo.trees import Tree

STRATEGIES = ("auto", "one_pass", "dense")

_Result = tuple[Float[Array, ""], list[ExampleGradients]]


def value_and_gradient(
  params: Tree, rule: ClipRule, strategy: str
) -> Callable[[Callable[[Tree], Array]], _Result]:
  """Returns a function from one example's loss to its value and gradient at `params`.

  That function is meant for `vmap`. What depends on the parameters alone is done here.
  """
  to_coordinates = rule.coordinates(params) if rule.coordinates else lambda g: g

  def dense(loss: Callable[[Tree], Array]) -> _Result:
    value, grads = jax.value_and_grad(loss)(params)
    return value, [Dense(g) for g in jax.tree.leaves(to_coordinates(grads))]

  def one_pass(loss: Callable[[Tree], Array]) -> _Result:
    program = Program(jax.value_and_grad(loss), params)
    loss_atom, *gradients = program.outputs
    found = []
    for atom, shape, blocks in zip(gradients, rule.shapes, rule.blocks, strict=True):
      terms = patterns.find_terms(program, atom) if len(blocks) == 1 else None
      found.append(terms if terms and _pays(terms, shape, strategy) else None)

    atoms = [loss_atom]
    for atom, terms in zip(gradients, found, strict=True):
      atoms += (
        [side.atom for t in terms for side in (t.left, t.right)] if terms else [atom]
      )
    values = dict(zip(map(id, atoms), program.evaluate(atoms), strict=True))

    def value(atom: object) -> Array:
      return jax.numpy.asarray(values[id(atom)])

    return value(loss_atom), [
      patterns.assemble(terms, shape, value) if terms else Dense(value(atom))
      for atom, shape, terms in zip(gradients, rule.shapes, found, strict=True)
    ]

  # Coordinates are a function of the written-out gradient.
  return dense if strategy == "dense" or rule.coordinates else one_pass


def _pays(terms: list[patterns.Term], shape: tuple[int, ...], strategy: str) -> bool:
  """Whether the operands are smaller than the gradient that they stand for."""
  held = sum(term.left.size() + term.right.size() for term in terms)
  return strategy == "one_pass" or held < math.prod(shape)
