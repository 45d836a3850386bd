"""Import models to TOSA, rewrite them in Python, and compile them with IREE."""
