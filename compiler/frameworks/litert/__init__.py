"""A .tflite in LiteRT."""
