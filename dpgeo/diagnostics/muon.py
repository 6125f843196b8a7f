"""The two errors of Newton–Schulz: the bias from noise, and that of too few steps."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import TypeAlias

import jax
import numpy as np
from jaxtyping import Array, Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy import special

from dpgeo import checks
from dpgeo.diagnostics import curves
from dpgeo.diagnostics.curves import Data, Estimate, energy
from dpgeo.geometry.newton_schulz import NewtonSchulz
from dpgeo.transforms.muon import scale_by_newton_schulz, scale_by_newton_schulz_bc
from dpgeo.trees import Tree

# A map of matrices that keeps their singular vectors, as a map of the singular values.
_Spectral: TypeAlias = Callable[[np.ndarray], np.ndarray]
# A link, as a function of noisy matrices, of ρ and of the probes' key.
_Noisy: TypeAlias = Callable[[np.ndarray, float, np.ndarray], Array]

_SINGULAR_VALUES = np.array([0.12, 0.08, 0.05, 0.03])
_ROWS, _COLUMNS = 4, 8
_SIGNAL = np.eye(_ROWS, _COLUMNS) * _SINGULAR_VALUES[:, None]
_LARGE_SHAPE = (256, 512)
_BATCH = 1024  # Draws in one call.

_VARIANTS = {
  "taylor_1": ("Taylor, κ = 1", NewtonSchulz(degree=1)),
  "taylor_2": ("Taylor, κ = 2 (the default)", NewtonSchulz()),
  "capped": ("Taylor, κ = 2, capped", NewtonSchulz(normalization="capped")),
  "quintic": ("quintic", NewtonSchulz(polynomial="quintic")),
}
_NORMALIZATIONS = {
  "capped": "M/max(1, ‖M‖), the paper's",
  "frobenius": "M/‖M‖, the default",
}
_METHODS = {"plain": "DP-Muon", "corrected": "DP-MuonBC"}


def measure_muon(
  *,
  rhos: Iterable[float] = (0.002, 0.004, 0.008, 0.016, 0.032, 0.064),
  steps: Iterable[int] = tuple(range(1, 11)),
  draws: int = 2**17,
  seed: int = 0,
) -> Data:
  """The bias of Q(M + noise) against ρ, and the distance of Q(M) from UVᵀ against q.

  M is 4×8, with singular values 0.12, 0.08, 0.05 and 0.03. The distance is also taken
  for a 256×512 Gaussian matrix of the same norm.

  Args:
    rhos: standard deviations of the noise in each entry of M.
    steps: numbers of iterations, q.
    draws: antithetic pairs of noise matrices at the least ρ, whose bias is the hardest
      to resolve. Twice the ρ takes a quarter as many, in whole batches of 1,024.
    seed: of the noise, the probes and the matrices.

  Returns:
    `settings`, `rhos` and `steps`. `against_rho` holds, for `capped` and `frobenius`
    and then for `plain` and `corrected`, the curves `bias` and `rms_error`.
    `against_steps` holds, for `small` and `large`, the curves `taylor_1`, `taylor_2`,
    `capped` and `quintic`.
  """
  rhos = curves.points("rhos", rhos, 1e-4, 1e2)
  steps = [checks.integer("steps", q) for q in curves.listed("steps", steps)]
  draws = checks.integer("draws", draws)
  batches = [math.ceil(draws * (min(rhos) / rho) ** 2 / _BATCH) for rho in rhos]
  rng = np.random.default_rng(checks.integer("seed", seed, minimum=0))
  large = rng.normal(size=_LARGE_SHAPE)
  large *= np.linalg.norm(_SIGNAL) / np.linalg.norm(large)
  left, right = (np.linalg.qr(rng.normal(size=(n, n))).Q for n in _SIGNAL.shape)
  settings = {
    "shape": [_ROWS, _COLUMNS],
    "singular_values": _SINGULAR_VALUES.tolist(),
    "large_shape": list(_LARGE_SHAPE),
    "draws": [_BATCH * count for count in batches],
    "seed": int(seed),
  }
  return {
    "settings": settings,
    "rhos": rhos,
    "steps": steps,
    "against_rho": {
      name: _against_rho(NewtonSchulz(normalization=name), rhos, batches, seed)
      for name in _NORMALIZATIONS
    },
    "against_steps": {
      "small": _against_steps(left @ _SIGNAL @ right, steps),
      "large": _against_steps(large, steps),
    },
  }


def draw_muon(data: Data) -> Figure:
  """The figure of what `measure_muon` returned."""
  figure, panels = curves.new_figure(
    "Newton–Schulz under noise (q = 5, κ = 2, J = 1), and without it.", 2, 2
  )
  for axes, (name, methods) in zip(panels, data["against_rho"].items(), strict=False):
    _draw_bias(axes, data["rhos"], methods, data["settings"]["singular_values"])
    axes.set_title(_NORMALIZATIONS[name])

  titles = {
    "small": "The same {}×{} matrix, rotated".format(*data["settings"]["shape"]),
    "large": "A {}×{} Gaussian matrix".format(*data["settings"]["large_shape"]),
  }
  for axes, (matrix, title) in zip(panels[2:], titles.items(), strict=True):
    for number, (name, curve) in enumerate(data["against_steps"][matrix].items()):
      curves.plot(axes, data["steps"], curve, _VARIANTS[name][0], number)
    axes.set(title=title, xscale="linear", xlabel="iterations q", ylim=(1e-8, 2))
    axes.set_ylabel("‖Q(M) − UVᵀ‖ / ‖UVᵀ‖")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
  for axes in (panels[0], panels[3]):
    axes.legend(fontsize="small", framealpha=1)
  return figure


def _draw_bias(
  axes: Axes, rhos: list[float], methods: Data, singular_values: list[float]
) -> None:
  for number, (name, method) in enumerate(methods.items()):
    curves.plot(axes, rhos, method["bias"], f"{_METHODS[name]}: bias", number)
    label = f"{_METHODS[name]}: error of one draw"
    axes.plot(rhos, method["rms_error"]["measured"], f"C{number}--", lw=1, label=label)
  axes.axvline(min(singular_values), color="0.5", lw=1, label="least singular value")
  largest = max(max(method["rms_error"]["measured"]) for method in methods.values())
  curves.tick_at(axes, rhos)
  axes.set(xlabel="noise ρ", ylabel="distance from Q(M)")
  axes.set_ylim(top=2 * largest)  # The leading terms soon leave the picture.


@functools.partial(jax.jit, static_argnames="settings")
def _orthogonalized(m: Float[Array, "*draws m n"], settings: NewtonSchulz) -> Tree:
  link = scale_by_newton_schulz(settings)
  return link.update(m, link.init(m))[0]


@functools.partial(jax.jit, static_argnames="settings")
def _corrected(
  m: Float[Array, "draws m n"], rho: float, key: Array, settings: NewtonSchulz
) -> Tree:
  link = scale_by_newton_schulz_bc(rho, settings=settings, key=key)
  return link.update(m, link.init(m))[0]


def _against_rho(
  settings: NewtonSchulz, rhos: list[float], batches: list[int], seed: int
) -> Data:
  """Bias and error, beside the bias's leading terms (ρ²/2)·ΔQ and −(ρ⁴/4)·Δ²Q."""
  q = functools.partial(_on_singular_values, settings=settings)
  target = np.eye(_ROWS, _COLUMNS) * q(_SINGULAR_VALUES)[:, None]
  second = np.linalg.norm(_laplacian(q)(_SINGULAR_VALUES))
  fourth = np.linalg.norm(_laplacian(_laplacian(q))(_SINGULAR_VALUES))

  def measure(link: _Noisy, leading_terms: list[float]) -> Data:
    rng, bias, rms_error = np.random.default_rng(seed), [], []
    for rho, count in zip(rhos, batches, strict=True):
      pairs = np.hstack([_antithetic(link, rho, rng) for _ in range(count)]) - target
      bias.append(_norm_of_mean(pairs.mean(axis=0)))
      rms_error.append(curves.mean(energy(pairs).mean(axis=0)).root())
    return {
      "bias": curves.curve(bias, leading_terms),
      "rms_error": curves.curve(rms_error),
    }

  return {
    "plain": measure(
      lambda m, *_: _orthogonalized(m, settings), [second * x**2 / 2 for x in rhos]
    ),
    "corrected": measure(
      functools.partial(_corrected, settings=settings),
      [fourth * x**4 / 4 for x in rhos],
    ),
  }


def _antithetic(
  link: _Noisy, rho: float, rng: np.random.Generator
) -> Float[np.ndarray, "2 draws m n"]:
  """The link at M + noise and at M − noise, in whose mean the first order cancels."""
  noise = rho * rng.normal(size=(_BATCH, _ROWS, _COLUMNS))
  key = rng.integers(2**32, size=2, dtype=np.uint32)
  return np.stack([link(_SIGNAL + noise, rho, key), link(_SIGNAL - noise, rho, key)])


def _norm_of_mean(errors: Float[np.ndarray, "draws m n"]) -> Estimate:
  """‖E[errors]‖, and the expected distance of the sample's mean from the true one.

  Q commutes with flipping the signs of a row and its column, so the mean is diagonal.
  """
  means = np.array([curves.mean(errors[:, i, i]) for i in range(_ROWS)])
  return Estimate(*np.linalg.norm(means, axis=0))


def _against_steps(m: Float[np.ndarray, "m n"], steps: list[int]) -> Data:
  u, s, vt = np.linalg.svd(m, full_matrices=False)
  polar, found = u @ vt, {}
  for name, (_, variant) in _VARIANTS.items():
    chosen = [dataclasses.replace(variant, steps=q) for q in steps]
    distances = [
      np.linalg.norm(np.asarray(_orthogonalized(m, x)) - polar) for x in chosen
    ]
    exact = [np.linalg.norm(_on_singular_values(s, x) - 1) for x in chosen]
    found[name] = curves.curve(
      [Estimate(d / len(s) ** 0.5, 0.0) for d in distances],
      [d / len(s) ** 0.5 for d in exact],
    )
  return found


def _on_singular_values(
  s: Float[np.ndarray, " m"], settings: NewtonSchulz
) -> Float[np.ndarray, " m"]:
  """Q in closed form: it keeps the singular vectors, and iterates s ← p(s²)·s."""
  norm = float(np.linalg.norm(s))
  s = s / (max(1, norm) if settings.normalization == "capped" else norm)
  k = np.arange(settings.degree + 1)
  taylor = np.polynomial.Polynomial(special.comb(2 * k, k) / 4**k)
  for _ in range(settings.steps):
    if settings.polynomial == "quintic":
      s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    else:
      s = s * taylor(1 - s**2)
  return s


def _laplacian(f: _Spectral, h: float = 1e-4) -> _Spectral:
  """Δ over all entries of the matrix, for distinct singular values.

  Along the diagonal it takes central differences. An entry off it moves the singular
  values at second order, and turns the singular vectors at first.
  """

  def result(s: np.ndarray) -> np.ndarray:
    y, extra = f(s), _COLUMNS - _ROWS
    up, down = (np.stack([f(s + d) for d in x * np.eye(_ROWS)]) for x in (h, -h))
    others = ~np.eye(_ROWS, dtype=bool)
    drift, turn = extra / s, extra * y / s**2
    for sign in (1, -1):
      gaps = np.where(others, s[:, None] + sign * s[None, :], np.inf)
      drift = drift + np.sum(1 / gaps, axis=1)
      turn = turn + np.sum((y[:, None] + sign * y[None, :]) / gaps**2, axis=1)
    return (
      np.sum(up - 2 * y + down, axis=0) / h**2 + drift @ (up - down) / (2 * h) - turn
    )

  return result
