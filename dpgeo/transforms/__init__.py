"""Optax links, one idea each. All of them run after the mechanism, and cost no privacy.

`tangent_coordinates` is the exception that runs inside it, on one example at a time.
"""
