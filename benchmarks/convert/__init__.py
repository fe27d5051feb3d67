"""One module a peer, each with `convert(conversion: Conversion) -> None`."""
