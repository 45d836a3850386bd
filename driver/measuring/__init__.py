"""Timing calls and comparing arrays. Nothing here needs the compiler."""
