"""Synthetic clinic records and notes, made up by fixed rules. No patient is real."""

import itertools
import random

from dpgeo.data.examples import Examples
from dpgeo.data.templates import PAIR

_SIZES = {"train": 10_000, "eval": 64}

# Complaint, diagnosis and treatment.
_CASES = (
  ("cough", "bronchitis", "rest"),
  ("cough", "asthma", "an inhaler"),
  ("fever", "influenza", "fluids"),
  ("fever", "pneumonia", "antibiotics"),
  ("headache", "migraine", "aspirin"),
  ("headache", "hypertension", "a diet"),
  ("rash", "eczema", "a cream"),
  ("rash", "allergy", "tablets"),
  ("back pain", "strain", "exercise"),
  ("knee pain", "arthritis", "exercise"),
  ("fatigue", "anemia", "iron"),
  ("fatigue", "diabetes", "insulin"),
)
_NOTES = (
  "{age}-year-old {sex} with {complaint} for {days} days. Likely {diagnosis}. "
  "Started on {treatment}.",
  "Seen today: {sex}, {age}, reporting {days} days of {complaint}. Impression: "
  "{diagnosis}. Plan: {treatment}.",
)


def load(split: str) -> Examples:
  """The same records on every call. No held-out record is a training record."""
  records = list(
    itertools.product(range(18, 90), ("woman", "man"), range(2, 15), _CASES)
  )
  rng = random.Random(0)
  records.sort(key=lambda _: rng.random())  # Unlike shuffle, stable across Pythons.
  pairs = []
  for age, sex, days, (complaint, diagnosis, treatment) in records[
    : sum(_SIZES.values())
  ]:
    note = _NOTES[rng.random() < 0.5].format(
      age=age,
      sex=sex,
      days=days,
      complaint=complaint,
      diagnosis=diagnosis,
      treatment=treatment,
    )
    record = f"{sex} | {age} | {complaint} | {days} days | {diagnosis} | {treatment}"
    pairs.append((record, note))
  rows = pairs[: _SIZES["train"]] if split == "train" else pairs[_SIZES["train"] :]
  return Examples("clinic", PAIR, list(rows), range(1, len(rows) + 1))
