"""For models that a mirror of the Hugging Face hub may lack."""

import re

import pytest

import dpgeo
from dpgeo.models import hub


def skip_unless_served(name, *, weights=True):
  """Skips the test if the hub refuses the model. Any other error fails it."""
  try:
    hub.locate(name, weights=weights)
  except dpgeo.UsageError as error:
    if refusal := re.search(r"HTTP 40[34]", str(error)):
      pytest.skip(f"The hub does not serve {name} ({refusal[0]})")
    raise
