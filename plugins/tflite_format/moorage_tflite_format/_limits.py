"""How much work a file may ask for.

The tables of a flatbuffer may share their contents, and its subgraphs may call each other. So a
small file can describe a huge model, and what is read or made is counted as it happens.
"""

from moorage.errors import ModelError

MAX_RANK = 32
MAX_NESTING = 24
MAX_FLATBUFFER_BYTES = 2**31 - 1
"""The format's own limit. A larger file keeps its weights after the flatbuffer."""


class Budget:
    """A limit on the total of one thing in a file."""

    def __init__(self, most: int, what: str) -> None:
        self._most, self._what, self._spent = most, what, 0

    def spend(self, amount: int = 1) -> None:
        self._spent += amount
        if self._spent > self._most:
            raise ModelError(f"The model has more than {self._most} {self._what}, the limit.")


class Budgets:
    """All the budgets of one file."""

    def __init__(self) -> None:
        self.operators = Budget(200_000, "operators")
        self.nodes = Budget(200_000, "nodes")
        self.operands = Budget(1_000_000, "operands")
        self.bytes = Budget(2**28, "bytes of names, options and scales")
        self.elements = Budget(2**28, "elements in weights that are sparse, packed or computed")
