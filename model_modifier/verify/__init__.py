"""The numeric check: runs a replacement against the nodes that it replaces."""
