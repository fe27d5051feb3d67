"""One module an engine, each with `load(setup: Setup) -> Runtime`."""
