"""The plugin "tflite_format": reads TensorFlow Lite files, and spells them in ONNX's operators.

`_file` reads the flatbuffer into values, `_translation` walks its operators, and `_operators` says
what each one means. The specification is TensorFlow Lite's `schema.fbs`, with LiteRT's kernels.
All of this package is private.
"""
