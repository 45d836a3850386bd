"""A model as users hand it over: its kind, its sizes and its example inputs."""
