"""Emitting an IREE module."""
