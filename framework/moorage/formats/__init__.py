"""Reading and writing ONNX, and what needs its library: type inference, and simplifying with that.

Private. `load` is the way in.
"""
