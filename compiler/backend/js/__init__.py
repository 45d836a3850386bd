"""Emitting WebAssembly, and the ES module that calls it."""
