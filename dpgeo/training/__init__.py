"""Runs a config: the step, the loop, checkpoints and the run's folder."""

from dpgeo.training.config import default_config
from dpgeo.training.preview import dry_run
from dpgeo.training.run import train

__all__ = ["default_config", "dry_run", "train"]
