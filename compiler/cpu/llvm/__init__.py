"""Running LLVM."""
