"""Gives σ for a target ε, or ε for a given σ.

dpgeo budget --num_examples=42061 --lot_size=1024 --steps=410 --delta=1e-5 --epsilon=8
dpgeo budget --num_examples=9919 --lot_size=64 --steps=300 --noise_multiplier=0.7
"""

import dataclasses
import json
from typing import Any

from absl import flags

from dpgeo import PrivacyPlan, UsageError
from dpgeo.privacy.report import describe, json_number, round_up

from . import command

_FLAGS: tuple[command.Flag, ...] = (
  (flags.DEFINE_integer, "num_examples", None, "N, the number of records."),
  (flags.DEFINE_integer, "lot_size", None, "the expected size of a Poisson lot."),
  (flags.DEFINE_integer, "steps", None, "the number of lots."),
  (flags.DEFINE_float, "delta", 1e-5, "δ, well below 1/N; by default 1e-5."),
  (flags.DEFINE_float, "epsilon", None, "the ε to find σ for."),
  (flags.DEFINE_float, "noise_multiplier", None, "the σ to find ε for."),
  (flags.DEFINE_string, "accountant", "pld", "pld (the default) or rdp."),
  (flags.DEFINE_bool, "json", False, "print JSON, with all digits."),
)


def main(arguments: list[str]) -> None:
  values = command.define(*_FLAGS)
  command.parse(values, arguments, __doc__, ["num_examples", "lot_size", "steps"])
  if (values.epsilon is None) == (values.noise_multiplier is None):
    raise UsageError(
      "Give either --epsilon, to find σ, or --noise_multiplier, to find ε."
    )

  names = ("num_examples", "lot_size", "steps", "delta", "accountant")
  shared: dict[str, Any] = {name: values[name].value for name in names}
  if values.epsilon is None:
    plan = PrivacyPlan(noise_multiplier=values.noise_multiplier, **shared)
  else:
    plan = PrivacyPlan.calibrate(epsilon=values.epsilon, **shared)

  if values.json:
    print(
      json.dumps(dataclasses.asdict(plan) | {"epsilon": json_number(plan.epsilon())})
    )
    return
  print(f"noise_multiplier  {round_up(plan.noise_multiplier, digits=5)}")
  print(f"epsilon           {round_up(plan.epsilon(), digits=5)}")
  print(f"epochs            {plan.steps * plan.sampling_rate:.3g}")
  print(f"With Poisson lots, by the {plan.accountant} accountant: {describe(plan)}")


if __name__ == "__main__":
  raise SystemExit(command.run(main))
