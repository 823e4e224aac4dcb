"""Names the files that people pass for an ONNX model by mistake, and says what to do instead.

Ask only about a file that has failed to parse: a valid model may start with almost any bytes.
"""

from __future__ import annotations

import re

_EXPORT = "Export the model to ONNX"
_FROM_TENSORFLOW = "Convert it to ONNX with tf2onnx"
_UNPACK = "Unpack it first"
_FROM_TEXT = "Convert it with `onnx.save(onnx.load(path), 'model.onnx')`"

HEAD_BYTES = 512
"""How much of a file's start `identify` looks at."""

# Patterns for the start of a file. The first that matches counts.
_BY_CONTENT = {
    rb"\x89MOORAGE": "a compiled network, which holds machine code. If you trust it as a program, "
    "use `runtime.load_compiled`",
    rb"....ORTM": "in ONNX Runtime's own format, `.ort`. Load the `.onnx` file that it came from",
    rb"....TFL3": "a TensorFlow Lite model. Load it with a plugin for that format",
    rb"....ET\d\d": f"an ExecuTorch program. {_EXPORT}",
    rb"....\0\0\0\0\{": f"a safetensors file, which holds weights and no graph. {_EXPORT}",
    rb"GGUF": f"a GGUF file, as llama.cpp reads. {_EXPORT}",
    rb"\x89HDF\r\n": f"an HDF5 file, such as a Keras model. {_FROM_TENSORFLOW}",
    rb"\x93NUMPY": "a NumPy array. Pass it as an input",
    rb"PK\x03\x04.{26}[^/]*\.npy": "a NumPy archive. Pass its arrays as inputs",
    rb"PK\x03\x04.{26}[ -~]*\.onnx": f"a zip archive with a model inside. {_UNPACK}",
    rb"PK\x03\x04": f"a zip archive, such as a PyTorch checkpoint or a Keras model. {_EXPORT}",
    rb"\x80[\x02-\x05]": f"a pickle, such as a PyTorch or scikit-learn model. {_EXPORT}",
    rb"\x1f\x8b": f"compressed with gzip. {_UNPACK}",
    rb"BZh\d": f"compressed with bzip2. {_UNPACK}",
    rb"\xfd7zXZ\0": f"compressed with xz. {_UNPACK}",
    rb"\x28\xb5\x2f\xfd": f"compressed with Zstandard. {_UNPACK}",
    rb"7z\xbc\xaf": f"a 7-Zip archive. {_UNPACK}",
    rb".{257}ustar": f"a tar archive. {_UNPACK}",
    rb"\x89PNG|\xff\xd8\xff": "an image. Pass it as an input",
}

# The same, for text, which may start with a byte order mark and with blank space.
_BY_TEXT = {
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the model with `git lfs pull`",
    rb"/annex/objects/": "a git-annex pointer. Fetch the model with `git annex get`",
    rb"(?i:<!doctype|<html)": "a web page. Download the raw file instead",
    rb"(<\?xml[^>]*>\s*)?<net ": f"an OpenVINO model. {_EXPORT}",
    rb"<\?xml": "XML, such as a server's error message. Download the model again",
    rb"7767517\s": f"an ncnn model. {_EXPORT}",
    rb'\{\s*"ir_?[vV]ersion"': f"ONNX written as JSON. {_FROM_TEXT}",
    rb"(<\s*)?ir_version\s*:": f"ONNX written as text. {_FROM_TEXT}",
    rb'\{\s*"': "JSON, such as a model's settings. Pass the `.onnx` file",
}

# Formats with no signature, most of them other protobuf messages.
_BY_NAME = {
    r"\.onnx[._]data(_\d+)?": "a side file of weights. Pass the `.onnx` file beside it",
    r"\.pb": f"a TensorFlow graph or a single tensor. {_FROM_TENSORFLOW} if it is a graph",
    r"\.mlmodel": f"a Core ML model. {_EXPORT}",
    r"\.pd(model|iparams)": "a PaddlePaddle model. Convert it to ONNX with Paddle2ONNX",
    r"\.caffemodel": f"a Caffe model. {_EXPORT}",
    r"\.(engine|plan|trt)": "a TensorRT engine. Load the `.onnx` file that it came from",
}


def identify(head: bytes, filename: str) -> str | None:
    """What a file that starts with `head` is, and the way out, in words that follow its name."""
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    for patterns, start in ((_BY_CONTENT, head), (_BY_TEXT, text)):
        for pattern, what in patterns.items():
            if re.match(pattern, start, re.DOTALL):
                return f"it is {what}"
    for ending, what in _BY_NAME.items():
        if re.search(f"{ending}$", filename.lower()):
            return f"by its name, it is {what}"
    return None
