"""Times the server against Infinity and llama.cpp: `python -m benchmarks.serving`."""
