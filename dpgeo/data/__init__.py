"""Records: reading them from files, and turning each into tokens on its own."""

from dpgeo.data.records import read_records

__all__ = ["read_records"]
