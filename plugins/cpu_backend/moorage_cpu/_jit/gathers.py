"""Loads whose lanes lie apart, in the way that suits the element and the instruction set."""

import numpy as np

from moorage_cpu._jit.values import BYTE, INT64, Pointer, Value

_WORD = np.dtype(np.uint32)


def gather(places: Pointer, mask: Value | None) -> Value:
    if places.k.target.family != "avx512" or places.dtype.itemsize >= _WORD.itemsize:
        return places.load(mask=mask)
    # There is no gather of narrow elements, so this takes the aligned word around each. Such a
    # word never reaches into another page, which makes it safe even at a buffer's edge.
    k, addresses = places.k, places.k.number(0).splat(places.lanes)
    lead = k.emit(f"ptrtoint {places} to {addresses.type}", INT64, places.lanes) & 3
    words = (places.view(BYTE) + -lead).view(_WORD).load(mask=mask)
    bits = words >> (lead << 3).convert("trunc", _WORD)
    narrow = np.dtype(f"u{places.dtype.itemsize}")
    return bits.convert("trunc", narrow).convert("bitcast", places.dtype)


def strided(start: Pointer, stride: Value | int, mask: Value | None) -> Value:
    """A vector of the elements that are `stride` apart. Only a short stride is a Python number."""
    k = start.k
    if isinstance(stride, int) and stride == 1:
        return start.load(k.lanes, mask)
    if isinstance(stride, int) and mask is None:
        return _interleaved(start, stride)
    if mask is not None or k.target.family == "avx512":
        return gather(start + k.vector(range(k.lanes), INT64) * stride, mask)
    result = Value(k, "poison", start.dtype, k.lanes)
    for lane in range(k.lanes):
        result = result.with_lane(lane, start.load())
        start = k.opaque(start + stride)
    return result


def _interleaved(start: Pointer, stride: int) -> Value:
    """Two loads and a shuffle. They overlap, so that nothing past the last element is touched."""
    lanes = start.k.lanes
    width = stride * lanes // 2
    picks = [lane * stride + (stride - 1) * (2 * lane >= lanes) for lane in range(lanes)]
    return start.load(width).shuffle((start + (width - stride + 1)).load(width), picks)
