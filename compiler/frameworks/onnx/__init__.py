"""Reading an ONNX model, for the frontend and the reference alike."""
