"""Counting FLOPs, bytes and memory. docs/cost.md states the conventions."""
