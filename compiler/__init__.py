"""The IR, the frontends that produce it, and the back end that compiles it."""
