"""Entry points. Each parses its flags and calls the library."""
