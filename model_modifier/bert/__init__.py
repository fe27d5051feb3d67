"""The built-in recipe, and what BertOp needs beyond a match: runs of layers, weight views, and which rows are read."""
