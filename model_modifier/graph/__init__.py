"""The normal form of a graph: calls inlined, shapes symbolic, arithmetic in one spelling."""
