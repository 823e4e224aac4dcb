"""Operators that read or write strings, which are arrays of Python objects."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from moorage.plugins import Node


def each(function: Callable[[Any], Any], x: Any, dtype: Any = object) -> Any:
    """`function` of every element, as an array of the same shape."""
    return np.array([function(item) for item in x.flat], dtype).reshape(x.shape)


def cast(node: Node, x: Any, like: Any = None) -> list[Any]:
    dtype = next(node.writes).dtype
    if dtype is None:
        return [each(_spelt, x)]
    if dtype.kind in "iu":
        return [each(lambda word: _integer(word) % 2**64, x, np.uint64)]
    return [each(float, x, np.float64)]


def _integer(word: str) -> int:
    try:
        return int(word)
    except ValueError:
        return int(float(word))


def _spelt(value: Any) -> str:
    """As onnxruntime spells it: the standard fixes only the infinities and NaN."""
    if isinstance(value, str):
        return value
    if value.dtype.kind in "biu":
        return str(int(value))
    digits = f"{float(value):.8g}"
    return {"nan": "NaN", "inf": "INF", "-inf": "-INF"}.get(digits, digits)


def _normalise(node: Node, x: Any) -> list[Any]:
    given = node.attributes
    if x.shape[:-1] not in ((), (1,)):
        raise ValueError(f"its input has the shape {x.shape}, not [C] or [1, C]")
    key: Callable[[str], str] = str if given["is_case_sensitive"] else str.lower
    stopwords = set(map(key, given.get("stopwords", ())))
    change = {"LOWER": str.lower, "UPPER": str.upper}.get(given["case_change_action"], str)
    kept = [change(word) for word in x.flat if key(word) not in stopwords]
    return [np.array(kept or [""], object).reshape(*x.shape[:-1], -1)]


def _split(node: Node, x: Any) -> list[Any]:
    delimiter, most = node.attributes.get("delimiter") or None, node.attributes.get("maxsplit", -1)
    rows: list[list[str]] = [
        (w if delimiter else w.strip()).split(delimiter, most) if w else [] for w in x.flat
    ]
    width = max(map(len, rows), default=0)
    padded = np.array([row + [""] * (width - len(row)) for row in rows], object)
    return [padded.reshape(*x.shape, width), np.reshape([*map(len, rows)], x.shape)]


def _full_match(node: Node, x: Any) -> list[Any]:
    pattern = re.compile(node.attributes["pattern"], re.ASCII)  # As \w and \d are in RE2.
    return [each(lambda word: bool(pattern.fullmatch(word)), x, bool)]


def _count_grams(node: Node, x: Any) -> list[Any]:
    given = node.attributes
    pool, starts = given.get("pool_strings") or given["pool_int64s"], given["ngram_counts"]
    ends = (*starts[1:], len(pool))
    grams = [
        tuple(pool[at : at + length])
        for length, (start, end) in enumerate(zip(starts, ends, strict=True), 1)
        for at in range(start, end, length)
    ]
    columns = dict(zip(grams, given["ngram_indexes"], strict=True))
    rows = np.atleast_2d(x).tolist()
    counts = np.zeros((len(rows), max(given["ngram_indexes"]) + 1), np.float32)
    for counted, row in zip(counts, rows, strict=True):
        np.add.at(counted, [columns[gram] for gram in _grams(given, row) if gram in columns], 1)
    if given["mode"] == "IDF":
        counts = np.minimum(counts, 1)
    if given["mode"] != "TF" and given.get("weights"):
        counts[:, given["ngram_indexes"]] *= given["weights"]
    return [counts if x.ndim == 2 else counts[0]]


def _grams(given: Mapping[str, Any], row: list[Any]) -> Iterable[tuple[Any, ...]]:
    for length in range(given["min_gram_length"], given["max_gram_length"] + 1):
        for step in range(1, 2 if length == 1 else given["max_skip_count"] + 2):
            yield from zip(*(row[i * step :] for i in range(length)), strict=False)


OPERATORS: Mapping[str, Callable[..., list[Any]]] = {
    "StringConcat": lambda node, left, right: [np.asarray(left + right, object)],
    "StringNormalizer": _normalise,
    "StringSplit": _split,
    "RegexFullMatch": _full_match,
    "TfIdfVectorizer": _count_grams,
}
