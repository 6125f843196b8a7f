"""Many runs under one protocol, and the table that they make."""

from dpgeo.sweeps.design import Row, Sweep
from dpgeo.sweeps.running import run_sweep
from dpgeo.sweeps.writing import write_table

__all__ = ["Row", "Sweep", "run_sweep", "write_table"]
