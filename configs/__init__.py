"""The configs that `--config` knows by name."""
