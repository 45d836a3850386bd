"""One package per kind of source model, each with an `import_model` that returns TOSA."""
