"""The time and memory of calibration, from ε = 0.01 to 1000 and up to a million steps.

python benchmarks/calibration.py
"""

import itertools
import time

from dpgeo import PrivacyPlan, UsageError
from dpgeo.speed.measuring import host_bytes

RECORDS = 1_000_000


def main() -> None:
  slowest = 0.0
  for epsilon, steps, lot in itertools.product(
    (0.01, 1, 30, 1000), (1, 1000, 1_000_000), (10, 10_000, 300_000, RECORDS)
  ):
    began = time.perf_counter()
    try:
      plan = PrivacyPlan.calibrate(
        num_examples=RECORDS, lot_size=lot, steps=steps, epsilon=epsilon, delta=1e-7
      )
      answer = f"σ = {plan.noise_multiplier:.5g}, ε = {plan.epsilon():.5g}"
    except UsageError as error:
      answer = str(error)
    slowest = max(slowest, seconds := time.perf_counter() - began)
    print(f"ε {epsilon}, {steps} lots of {lot}: {seconds:.1f} s. {answer}", flush=True)
  print(f"Slowest: {slowest:.1f} s. Peak memory: {(host_bytes() or 0) / 1e9:.2f} GB.")


if __name__ == "__main__":
  main()
