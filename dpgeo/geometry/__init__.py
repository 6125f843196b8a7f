"""Plain linear algebra on one matrix at a time. Knows nothing of privacy or Optax."""
