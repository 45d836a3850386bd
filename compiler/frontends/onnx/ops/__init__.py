"""The lowerings of ONNX ops, by family. The registry imports every module here."""
