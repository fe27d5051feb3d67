"""The nodes of a function or a graph, with calls inlined, linked so that they can be edited."""
