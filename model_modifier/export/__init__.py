"""Exports Hub models as SavedModels, and keeps them in a cache."""
