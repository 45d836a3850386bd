"""Laying out a module: its functions, the launcher that calls them, and its thread pool."""
