"""From a model to a module or an executable."""
