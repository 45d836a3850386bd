"""Loading, calling and timing compiled models. Nothing here imports the compiler."""
