"""Emitting a static library that needs no Python, no IREE and no heap."""
