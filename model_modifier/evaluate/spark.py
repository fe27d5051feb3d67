"""Spark's executors need no TensorFlow for a standalone folder, so these live in the runtime."""

from model_modifier_runtime.spark import Scoring, score

__all__ = ["Scoring", "score"]
