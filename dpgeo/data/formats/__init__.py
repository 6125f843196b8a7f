"""One reader for each kind of file. Each yields numbered records as it reads."""
