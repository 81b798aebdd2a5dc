"""Logged experience: readers, writers and `Dataset`. Reading never runs code from a file."""
