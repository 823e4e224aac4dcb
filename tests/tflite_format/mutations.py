"""Damages TensorFlow Lite files in seeded ways, and loads and runs each under caps.

`python -m tests.tflite_format.mutations FIRST LAST BACKEND,... [FILE]` prints a line for each seed.
"""

import copy
import random
import struct
import sys
from functools import partial
from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from benchmarks.tflite import random_feeds
from tests.models import mutations
from tests.tflite_format.cases import CASES, build
from tests.tflite_format.files import packed

NUMBERS = [0, 0, 1, 1, -1, 2, 3, 4, 5, -7, 9, 64, 127, 1000, 2**31 - 1, -(2**31)]
FLOATS = [0.0, -1.0, 1e30, 1e-40, np.inf, np.nan]


def mutant(seed):
    """A damaged file, and the feeds of the file that it was."""
    dice = random.Random(seed)
    file = build(dice.choice(sorted(CASES)), seed)
    if dice.random() < 0.4:
        content = bytearray(file.content())
        return _scramble(content, dice, range(len(content) - 4)), file.feeds
    while True:
        model = copy.deepcopy(file.model)
        for _ in range(dice.choice([1, 1, 2, 3])):
            _edit(*dice.choice(list(_fields(model))), dice)
        try:
            return packed(model), file.feeds
        except (TypeError, ValueError, AttributeError, OverflowError, struct.error):
            continue  # The new value does not fit its field.


def real_mutant(path, seed):
    """The same for a published model. Its weights are spared, or they would take most hits."""
    dice, content = random.Random(seed), bytearray(Path(path).read_bytes())
    model = schema.Model.GetRootAs(content)
    structure = np.ones(len(content), bool)
    for index in range(model.BuffersLength()):
        if (length := model.Buffers(index).DataLength()) > 64:
            start = model.Buffers(index).DataAsNumpy().ctypes.data - _address(content)
            structure[start : start + length] = False
    feeds = random_feeds(Interpreter(path))
    return _scramble(content, dice, np.flatnonzero(structure[:-4])), feeds


def _address(content):
    return np.frombuffer(content, np.uint8).ctypes.data


def _scramble(content, dice, places):
    """Offsets, lengths and vtables are all small words, so whole words are written too."""
    if dice.random() < 0.15:
        return bytes(content[: dice.randrange(8, len(content))])
    for _ in range(dice.randint(1, 3)):
        place = int(places[dice.randrange(len(places))])
        if dice.random() < 0.5:
            content[place] = dice.randrange(256)
        else:
            struct.pack_into("<i", content, place & ~3, dice.choice(NUMBERS))
    return bytes(content)


def _fields(table):
    """Every field that is set. Those that decide sizes come several times, to be hit more often."""
    for name, value in vars(table).items():
        if value is not None:
            often = name in ("shape", "inputs", "data") or type(table).__name__.endswith("OptionsT")
            yield from [(table, name)] * (5 if often else 1)
        for inner in value if isinstance(value, list) else [value]:
            if hasattr(inner, "Pack"):
                yield from _fields(inner)


def _edit(table, name, dice):
    value = getattr(table, name)
    if isinstance(value, np.ndarray) and len(value) >= 4:
        raw = bytearray(value)
        struct.pack_into("<i", raw, 4 * dice.randrange(len(raw) // 4), dice.choice(NUMBERS))
        value = np.frombuffer(raw, np.uint8)
    elif isinstance(value, list) and value:
        place, action = dice.randrange(len(value)), dice.choice(["drop", "repeat", "set", "set"])
        if action == "set" and not hasattr(value[place], "Pack"):
            value[place] = _other(value[place], dice)
        else:
            value[place : place + 1] = [value[place]] * (0 if action == "drop" else 2)
    else:
        value = _other(value, dice)
    setattr(table, name, value)


def _other(value, dice):
    if isinstance(value, str):
        return dice.choice(["", "t0", 'a"; }\n\0', b"\xff\xfe"])
    if isinstance(value, float):
        return dice.choice(FLOATS)
    if isinstance(value, int):
        return dice.choice([dice.choice(NUMBERS), dice.randrange(20), dice.randrange(160)])
    return None


if __name__ == "__main__":
    mutations.main(*sys.argv[1:4], partial(real_mutant, sys.argv[4]) if sys.argv[4:] else mutant)
