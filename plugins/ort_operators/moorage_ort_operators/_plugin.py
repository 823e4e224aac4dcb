"""The hook of the plugin "ort_operators". A definition is imported when a model first needs it."""

import importlib
import inspect
from functools import cached_property
from typing import Any, NoReturn

import moorage
from moorage.errors import UnsupportedError
from moorage.plugins import Operator

MOORAGE_API_VERSION = 2

_CONTRIB = {
    "_layers": {
        "BiasGelu": "bias_gelu",
        "FastGelu": "fast_gelu",
        "FusedConv": "fused_conv",
        "FusedGemm": "fused_gemm",
        "FusedMatMul": "fused_matmul",
        "Gelu": "gelu",
        "QuickGelu": "quick_gelu",
        "TransposeMatMul": "fused_matmul",
        "Trilu": "trilu",
    },
    "_norms": {
        "EmbedLayerNormalization": "embed_layer_norm",
        "QEmbedLayerNormalization": "quantised_embed_layer_norm",
        "SkipLayerNormalization": "skip_layer_norm",
        "SkipSimplifiedLayerNormalization": "skip_rms_norm",
    },
    "_attention": {
        "Attention": "attention",
        "MultiHeadAttention": "multi_head_attention",
        "QAttention": "quantised_attention",
    },
    "_decoders": {
        "GroupQueryAttention": "group_query_attention",
        "RotaryEmbedding": "rotary_embedding",
    },
    "_blocks": {"GatherBlockQuantized": "gather_block_quantised", "MatMulNBits": "matmul_n_bits"},
    "_products": {
        "DynamicQuantizeLSTM": "dynamic_quantize_lstm",
        "DynamicQuantizeMatMul": "dynamic_quantize_matmul",
        "MatMulIntegerToFloat": "matmul_integer_to_float",
        "QGemm": "quantised_gemm",
    },
    "_qlinear": {
        "DequantizeLinear": "dequantize",
        "NhwcMaxPool": "channels_last_max_pool",
        "QLinearAdd": "add",
        "QLinearAveragePool": "average_pool",
        "QLinearConcat": "concat",
        "QLinearConv": "conv",
        "QLinearGlobalAveragePool": "global_average_pool",
        "QLinearLeakyRelu": "leaky_relu",
        "QLinearMul": "mul",
        "QLinearReduceMean": "reduce_mean",
        "QLinearSigmoid": "sigmoid",
        "QLinearSoftmax": "softmax",
        "QLinearWhere": "where",
        "QuantizeLinear": "quantize",
    },
}
"""The operators of the domain com.microsoft: by module, the function that expands each."""

_WITH_CASES = (
    "add",
    "fused_gemm",
    "matmul_n_bits",
    "multi_head_attention",
    "reduce_mean",
    "skip_rms_norm",
)

_IN_ONNX_DOMAIN = (
    ("Gelu", range(1, 20), "_layers", "gelu"),
    ("LayerNormalization", range(1, 17), "_norms", "layer_norm"),
    ("SimplifiedLayerNormalization", range(1, 2**31), "_norms", "rms_norm"),
)
"""What the tools put into ONNX's own domain, with the opsets that lack it."""

_BLOCKED_LAYOUT = (
    *("AveragePool", "Conv", "GlobalAveragePool", "GlobalMaxPool", "MaxPool"),
    *("ReorderInput", "ReorderOutput", "Upsample"),
)


class _Imported:
    """A function of this package, whose module is imported at its first use."""

    def __init__(self, module: str, name: str) -> None:
        self._module, self._name = module, name

    @cached_property
    def _function(self) -> Any:
        return getattr(importlib.import_module(f"{__package__}.{self._module}"), self._name)

    @cached_property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._function)

    def __call__(self, *inputs: Any, **attributes: Any) -> Any:
        return self._function(*inputs, **attributes)


def _for_one_machine(*inputs: Any, **attributes: Any) -> NoReturn:
    raise UnsupportedError(
        "its blocked layout suits only the processor that optimised the file. Load the original "
        "model, or optimise it at the level ORT_ENABLE_EXTENDED"
    )


@moorage.hookimpl
def moorage_operators() -> list[Operator]:
    contrib = (
        Operator(
            "com.microsoft",
            name,
            expand=_Imported(module, function),
            cases=_Imported("_cases", function) if function in _WITH_CASES else None,
        )
        for module, functions in _CONTRIB.items()
        for name, function in functions.items()
    )
    standard = (
        Operator("", name, expand=_Imported(module, function), opsets=opsets)
        for name, opsets, module, function in _IN_ONNX_DOMAIN
    )
    refused = (
        Operator("com.microsoft.nchwc", name, expand=_for_one_machine) for name in _BLOCKED_LAYOUT
    )
    return [*contrib, *standard, *refused]
