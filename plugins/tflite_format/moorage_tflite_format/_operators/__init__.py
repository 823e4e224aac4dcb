"""The function that translates each operator, by the operator's name in the schema."""

from moorage_tflite_format._layer import Translator
from moorage_tflite_format._operators import (
    control,
    detection,
    elementwise,
    images,
    indexing,
    products,
    recurrent,
    reductions,
    shapes,
    signals,
)

_FAMILIES = (
    *(control, detection, elementwise, images, indexing),
    *(products, recurrent, reductions, shapes, signals),
)
TRANSLATORS: dict[str, Translator] = {
    name: translator for family in _FAMILIES for name, translator in family.TABLE.items()
}
