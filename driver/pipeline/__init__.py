"""Naming, running, checking and showing passes."""
