"""Seeded random shapes and arrays."""

import random

import numpy as np


class Dice(random.Random):
    def pick(self, *options):
        return self.choice(options)

    def ints(self, count, low, high):
        return [self.randint(low, high) for _ in range(count)]

    def shape(self, rank=None, empty=True):
        rank = self.randint(1, 4) if rank is None else rank
        return [self.pick(1, 1, 2, 3, 3, 4, 5, 7, 9, 0 if empty else 2) for _ in range(rank)]

    def like(self, shape):
        """A shape that broadcasts to this one."""
        return [self.pick(dim, dim, 1) for dim in shape[self.randint(0, len(shape)) :]]

    def axis(self, shape):
        return self.randrange(-len(shape), len(shape))

    def axes(self, shape):
        return self.sample(range(len(shape)), self.randint(1, len(shape)))

    def array(self, shape, dtype=np.float32, low=-9, high=9):
        source, kind = np.random.default_rng(self.getrandbits(32)), np.dtype(dtype).kind
        if kind == "f":
            return np.asarray(source.standard_normal(shape), dtype)
        low, high = (0, 1) if kind == "b" else (max(low, np.iinfo(dtype).min), high)
        return np.asarray(source.integers(low, high, shape, endpoint=True), dtype)

    def wild(self, shape):
        """Floats with infinities, NaNs, zeros and halves among them."""
        array = self.array(shape)
        for place in range(0, array.size, 2):
            array.flat[place] = self.pick(np.inf, -np.inf, np.nan, 0, 1, -1, 0.5, 2.5, -1.5)
        return array
