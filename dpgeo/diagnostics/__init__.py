"""The papers' diagnostics, measured through dpgeo's own links on synthetic matrices.

Each `measure_` function returns plain data, which its `draw_` function makes a figure
of. No record is read, so nothing here is private.
"""

from dpgeo.diagnostics.floor import draw_floor, measure_floor
from dpgeo.diagnostics.gauge import draw_gauge, measure_gauge
from dpgeo.diagnostics.muon import draw_muon, measure_muon

__all__ = [
  "draw_floor",
  "draw_gauge",
  "draw_muon",
  "measure_floor",
  "measure_gauge",
  "measure_muon",
]
