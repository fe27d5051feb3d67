"""Tokenise text, call a model's signature, and read and score data sets."""
