"""Symbolic sizes, and the constants that a graph computes its shapes from."""
