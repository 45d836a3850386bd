"""What finds, runs and checks passes. The untyped MLIR bindings stay in here."""
