"""Sums of products of small integers, in the instructions that each target has for them."""

from dataclasses import replace

import numpy as np

from moorage_cpu._jit.targets import Target
from moorage_cpu._jit.values import BYTE, INT32, DType, Value

INT8 = np.dtype(np.int8)
INT16 = np.dtype(np.int16)


def left_bytes(target: Target) -> DType:
    """The type in which `add_quads` takes its left factor. Its right one is always int8."""
    return INT8 if target.machine == "aarch64" else BYTE


def saturates(target: Target) -> bool:
    """Whether `add_quads` is exact only for a right factor in [-64, 64].

    Without VNNI, x86 first adds two products in 16 bits.
    """
    return target.machine == "x86_64" and not target.dot


def as_type(vector: Value, dtype: DType) -> Value:
    """The same bits, as elements of another size."""
    like = replace(
        vector, dtype=dtype, lanes=vector.lanes * vector.dtype.itemsize // dtype.itemsize
    )
    return vector.k.emit(f"bitcast {vector} to {like.type}", dtype, like.lanes)


def add_quads(sums: Value, left: Value, right: Value) -> Value:
    """Add to each int32 the four products of the bytes in its lane. Each is a whole register."""
    k = sums.k
    a, b = as_type(left, left_bytes(k.target)), as_type(right, INT8)
    if k.target.dot == "dotprod":
        return k.call("llvm.aarch64.neon.sdot.v4i32.v16i8", sums, sums, a, b)
    if k.target.dot:
        # LLVM 22 takes bytes, and upgrades this older form when it parses it.
        factors = (as_type(factor, INT32) for factor in (a, b))
        return k.call(f"llvm.x86.avx512.vpdpbusd.{32 * sums.lanes}", sums, sums, *factors)
    if k.target.machine == "aarch64":
        products = a.convert("sext", INT16) * b.convert("sext", INT16)
        return sums + _neighbours(_neighbours(products.convert("sext", INT32)))
    return add_halves(sums, byte_pairs(a, b))


def byte_pairs(left: Value, right: Value) -> Value:
    """On x86: as int16, the sums of each two products of unsigned bytes by signed ones."""
    a, b = as_type(left, BYTE), as_type(right, INT8)
    names = {16: "ssse3.pmadd.ub.sw.128", 32: "avx2.pmadd.ub.sw", 64: "avx512.pmaddubs.w.512"}
    return a.k.call(f"llvm.x86.{names[a.lanes]}", as_type(a, INT16), a, b)


def add_halves(sums: Value, halves: Value) -> Value:
    """On x86: add to each int32 the two int16 in its lane."""
    return add_pairs(sums, halves, sums.k.number(1, INT16).splat(halves.lanes))


def add_pairs(sums: Value, left: Value, right: Value) -> Value:
    """Add to each int32 the two products of the int16 in its lane."""
    a, b = (as_type(factor, INT16) for factor in (left, right))
    if sums.k.target.machine == "aarch64":
        return sums + _neighbours(a.convert("sext", INT32) * b.convert("sext", INT32))
    names = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
    return sums + sums.k.call(f"llvm.x86.{names[sums.lanes]}", sums, a, b)


def _neighbours(vector: Value) -> Value:
    even, odd = (list(range(first, vector.lanes, 2)) for first in (0, 1))
    return vector.shuffle(vector, even) + vector.shuffle(vector, odd)
