"""Making, stepping and checking environments. NumPy only."""
