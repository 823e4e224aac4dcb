"""Libraries that call onnxruntime, run as they are on it and on Moorage."""
