"""ONNX loading, shapes, simplification and the meaning of operators. Private as a whole."""
