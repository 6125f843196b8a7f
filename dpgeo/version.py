"""The version of dpgeo."""

__version__ = "0.1.0"
