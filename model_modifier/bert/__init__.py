"""The built-in recipes, and the way from their matches to a BertOp: layers, embeddings, masks, head and rows."""
