"""Errors, files, the host, limits and text for people. Nothing here knows MLIR."""
