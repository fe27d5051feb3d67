"""Carries out the pickled `Conversion` on standard input."""

import importlib
import pickle
import sys

conversion = pickle.load(sys.stdin.buffer)
importlib.import_module(f"benchmarks.convert.{conversion.runtime}").convert(conversion)
