"""The round, and all that surrounds it: evaluation, checkpoints and loggers."""
