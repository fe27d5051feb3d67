"""BertOp as it stands in a graph: its description, its settings, and what can be done to a fused model."""
