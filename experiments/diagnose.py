"""Draws the papers' diagnostics, on synthetic matrices and a CPU.

  dpgeo diagnose
  dpgeo diagnose --only=gauge --output=figures

gauge  update norm and noise energy in Z = (cA)(B/c)ᵀ against c
floor  PRISM's amplification of noise, with and without its eigenvalue floor
muon   the bias of Newton–Schulz against ρ, and its error against q

Each writes NAME.png and NAME.json, in place of any that are there.
"""

import io
from typing import Any

from absl import flags

from dpgeo import checks, diagnostics, files

from . import command

_FLAGS: tuple[command.Flag, ...] = (
  (flags.DEFINE_string, "only", None, "gauge, floor or muon; by default all three."),
  (
    flags.DEFINE_string,
    "output",
    "runs/diagnostics",
    "a folder; by default runs/diagnostics.",
  ),
  (flags.DEFINE_integer, "seed", 0, "of the matrices and the noise; by default 0."),
)


def main(arguments: list[str]) -> None:
  values = command.define(*_FLAGS)
  command.parse(values, arguments, __doc__, ["output"])
  known = {
    "gauge": (diagnostics.measure_gauge, diagnostics.draw_gauge, _gauge_table),
    "floor": (diagnostics.measure_floor, diagnostics.draw_floor, _floor_table),
    "muon": (diagnostics.measure_muon, diagnostics.draw_muon, _muon_table),
  }
  if values.only is not None:
    checks.choice("--only", values.only, known)
  checks.integer("--seed", values.seed, minimum=0)
  output = command.output_folder(values.output)

  for name in [values.only] if values.only else known:
    measure, draw, table = known[name]
    data, png = measure(seed=values.seed), io.BytesIO()  # type: ignore[operator]
    draw(data).savefig(png, format="png", dpi=100)
    with command.writing(output):
      files.write_json(output / f"{name}.json", data)
      files.write_whole(output / f"{name}.png", png.getvalue())
    print(f"{table(data)}\nWrote {output / name}.png and .json\n", flush=True)


def _gauge_table(data: dict[str, Any]) -> str:
  rows = {name: method["noise_energy"] for name, method in data["methods"].items()}
  return _table("gauge: noise energy in Z, over η²", "c", data["scales"], rows)


def _floor_table(data: dict[str, Any]) -> str:
  title = "floor: amplification of noise in Z, under each floor"
  return _table(title, "largest s", data["sizes"], data["against_size"])


def _muon_table(data: dict[str, Any]) -> str:
  rows = {
    f"{normalization}, {name}": method["bias"]
    for normalization, methods in data["against_rho"].items()
    for name, method in methods.items()
  }
  return _table("muon: bias of Newton–Schulz", "ρ", data["rhos"], rows)


def _table(title: str, axis: str, points: list[float], curves: dict[str, Any]) -> str:
  rows = {axis: points} | {name: curve["measured"] for name, curve in curves.items()}
  width = max(map(len, rows))
  lines = [
    f"  {name:{width}}" + "".join(f"{x:9.3g}" for x in row)
    for name, row in rows.items()
  ]
  return "\n".join([title, *lines])


if __name__ == "__main__":
  raise SystemExit(command.run(main))
