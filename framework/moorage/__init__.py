"""Run ONNX models on backends that are plugins, in memory that the caller owns."""
