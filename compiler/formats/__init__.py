"""TOSA files, in and out."""
