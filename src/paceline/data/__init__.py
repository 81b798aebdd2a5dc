"""Spaces, rows, episodes and statistics. NumPy only."""
