"""Writing what a model is shipped as: a .vmfb, a C library, or a module for JavaScript."""
