"""PRISM in float64 on whole m×n matrices, by projectors, Sylvester equations and SVDs.

It shares no code and no coordinates with dpgeo's version.
"""

import numpy as np
from scipy import linalg


def project(z, rank, g):
  """The projection of g on the tangent space at z."""
  u, _, vt = np.linalg.svd(z)
  left, right = u[:, :rank] @ u[:, :rank].T, vt[:rank].T @ vt[:rank]
  return left @ g + g @ right - left @ g @ right


def balanced(z, near):
  """The balanced factors of z's best rank-r approximation nearest to `near`."""
  rank = near[0].shape[1]
  u, s, vt = np.linalg.svd(z)
  stacked = np.vstack([u[:, :rank], vt[:rank].T]) * np.sqrt(s[:rank])
  rotation, _ = linalg.orthogonal_procrustes(stacked, np.vstack(near))
  return np.split(stacked @ rotation, [len(z)])


def lift(a, b, tangent):
  """The least-norm (dA, dB) with dA·Bᵀ + A·dBᵀ = tangent."""
  multiplier = np.linalg.lstsq(
    np.kron(np.eye(len(a)), b @ b.T) + np.kron(a @ a.T, np.eye(len(b))),
    tangent.ravel(),
    rcond=1e-10,
  )[0].reshape(tangent.shape)
  return multiplier @ b, multiplier.T @ a


def trajectory(
  starts, lots, *, clip_norm, learning_rate, lot_size, floor=None, decay=0.0
):
  """Each module's Z after each noiseless step. lots[t][i] is (examples, m, n)."""
  starts = [[np.float64(x) for x in pair] for pair in starts]
  factors = [balanced(a @ b.T, (a, b)) for a, b in starts]
  first, second = ([[0, 0] for _ in starts] for _ in range(2))
  for t, lot in enumerate(lots, 1):
    tangents = [
      project(a @ b.T, a.shape[1], np.float64(g))
      for (a, b), g in zip(factors, lot, strict=True)
    ]
    norms = np.sqrt(sum(np.sum(g**2, axis=(1, 2)) for g in tangents))
    weights = np.minimum(1, clip_norm / norms) / lot_size
    for i, (a, b) in enumerate(factors):
      moves = []
      for side, d in enumerate(lift(a, b, np.tensordot(weights, tangents[i], 1))):
        first[i][side] = 0.9 * first[i][side] + 0.1 * d
        second[i][side] = 0.999 * second[i][side] + 0.001 * d.T @ d / len(d)
        values, vectors = np.linalg.eigh(second[i][side] / (1 - 0.999**t))
        least = floor((b, a)[side]) if floor else 0
        values = np.maximum(values + 1e-8, max(least, (values.max() + 1e-8) / 1e4))
        direction = (
          first[i][side] / (1 - 0.9**t) @ (vectors / np.sqrt(values)) @ vectors.T
        )
        moves.append(-learning_rate * (direction + decay * (a, b)[side]))
      factors[i] = balanced(a @ b.T + moves[0] @ b.T + a @ moves[1].T, (a, b))
    yield [a @ b.T for a, b in factors]
