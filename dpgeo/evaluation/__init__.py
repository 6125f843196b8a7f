"""Scores of a model on held-out records. ε does not cover them."""
