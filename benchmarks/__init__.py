"""Times fused models against other engines. `python -m benchmarks.run --help` is the place to start.

`protocol`, `worker`, `convert` and `runtimes` also run in the peers' environment, which has neither TensorFlow nor
`model_modifier`.
"""
