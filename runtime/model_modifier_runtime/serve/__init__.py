"""The server: `python -m model_modifier_runtime.serve MODEL`."""
