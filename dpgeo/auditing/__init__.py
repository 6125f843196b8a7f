"""Empirical lower bounds on ε, from canaries. They need the `audit` extra."""

from dpgeo.auditing.gradients import audit_gradients
from dpgeo.auditing.result import Audit
from dpgeo.auditing.texts import audit_texts

__all__ = ["Audit", "audit_gradients", "audit_texts"]
