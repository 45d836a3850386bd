"""Rewrites on TOSA, written in Python."""
