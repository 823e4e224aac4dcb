"""The plugin "ort_operators": what onnxruntime's optimiser, quantiser and model builder write.

Each operator is spelt in standard ones, and so reaches the same kernels as its plain form. The
specification is onnxruntime's `docs/ContribOperators.md`. All of this package is private.
"""
