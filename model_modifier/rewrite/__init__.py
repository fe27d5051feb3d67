"""Applies a recipe to everything in a model that serves: its signatures and its other inference functions."""
