"""The plumbing that the named optimizers share."""

from collections.abc import Callable
from typing import TypeAlias, TypeVar

import jax
import optax

from dpgeo import checks
from dpgeo.privacy.rule import check_floats
from dpgeo.transforms.adam import scale_by_adam_under
from dpgeo.trees import Tree, widen

Link: TypeAlias = optax.GradientTransformation
Optimizer: TypeAlias = optax.GradientTransformationExtraArgs
_State = TypeVar("_State")


class Chain(optax.GradientTransformationExtraArgs):
  """An optimizer that remembers its links, so that the trainer can add to them."""

  links: tuple[Link, ...]


def chain(*links: Link) -> Chain:
  """`optax.chain`, with its state in float32 even for narrower parameters."""
  init, update = optax.chain(*links)

  def wide_init(params: Tree) -> Tree:
    check_floats(params)
    return init(jax.tree.map(widen, params))

  made = Chain(wide_init, update)
  made.links = links
  return made


def find_state(state: Tree, kind: type[_State]) -> _State | None:
  """The state of one link, wherever it is in a chain's."""
  nodes = jax.tree.leaves(state, lambda x: isinstance(x, kind))
  found = [node for node in nodes if isinstance(node, kind)]
  if len(found) > 1:
    raise checks.UsageError(
      f"This state holds {len(found)} of {kind.__name__}. Put that link in once."
    )
  return found[0] if found else None


def route(rule: Callable[[Tree], Tree], *links: Link, rest: Link) -> Link:
  """Sends the leaves that `rule` marks through `links`, and the others to `rest`."""
  return optax.partition(
    {"marked": optax.chain(*links), "rest": rest},
    lambda tree: jax.tree.map(lambda mark: "marked" if mark else "rest", rule(tree)),
  )


def adam(
  tau: float,
  shared_rate: optax.ScalarOrSchedule,
  own_rate: optax.ScalarOrSchedule | None,
  weight_decay: float,
  b1: float,
  b2: float = 0.999,
) -> Link:
  """AdamW, for the leaves that a method leaves over."""
  return optax.chain(
    scale_by_adam_under(tau, b1=b1, b2=b2),
    decay(optax.add_decayed_weights, weight_decay),
    descend(shared_rate if own_rate is None else own_rate),
  )


def muon_s_adam(
  tau: float,
  shared_rate: optax.ScalarOrSchedule,
  own_rate: optax.ScalarOrSchedule | None,
  weight_decay: float,
  b1: float | None,
) -> Link:
  """`adam` beside a Muon, whose momentum it does not share."""
  b1 = 0.9 if b1 is None else b1
  checks.hyperparameter("adam_b1", b1, 1)
  return adam(tau, shared_rate, own_rate, weight_decay, b1)


def heavy_ball(momentum: float) -> Link:
  """M ← βM + g."""
  checks.hyperparameter("momentum", momentum, 1)
  return optax.trace(momentum)


def decay(link: Callable[[float], Link], weight_decay: float) -> Link:
  """`link(weight_decay)`, or nothing at zero, so that `update` needs no parameters."""
  checks.hyperparameter("weight_decay", weight_decay)
  off = not isinstance(weight_decay, jax.Array) and weight_decay == 0
  return optax.identity() if off else link(weight_decay)


def descend(learning_rate: optax.ScalarOrSchedule) -> Link:
  """g ← −η·g."""
  checks.hyperparameter("learning_rate", learning_rate)
  return optax.scale_by_learning_rate(learning_rate)


def check_betas(b1: float, b2: float) -> None:
  """Refuses decays outside [0, 1)."""
  checks.hyperparameter("b1", b1, 1)
  checks.hyperparameter("b2", b2, 1)
