"""The papers' public data sets, from a folder of files or through TFDS.

Each module has `load(data_dir)`, for training and validation, and `tests(data_dir)`,
for the splits that tables report. Both routes give the same records in the same order.
"""

from dpgeo.data.benchmarks import arithmetic, dart, e2e, glue

BENCHMARKS = {"e2e": e2e, "dart": dart, "glue8": glue, "math": arithmetic}
