"""Compares the peak memory that loading a model adds with the size of its weights.

python benchmarks/loading.py [MODEL]
"""

import resource
import sys

import jax

from dpgeo.models import load_pretrained


def peak() -> int:
  return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main(name: str = "HuggingFaceTB/SmolLM2-135M") -> None:
  jax.block_until_ready(jax.numpy.zeros(()))
  before = peak()
  model = load_pretrained(name).model
  size = sum(x.nbytes for x in jax.tree.leaves(model))
  print(f"weights {size / 1e9:.2f} GB, peak {(peak() - before) / size:.2f}× that")


if __name__ == "__main__":
  main(*sys.argv[1:])
