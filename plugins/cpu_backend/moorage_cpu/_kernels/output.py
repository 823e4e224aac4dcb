"""The end of every tuned kernel: apply the epilogue to a vector of results, and store it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, cast

from moorage.plugins.compiler import Apply, Epilogue, Given, Instruction, Number, Parameter, Task
from moorage_cpu._jit import functions
from moorage_cpu._jit.builder import Builder
from moorage_cpu._jit.values import FLOAT, Pointer, Value

Extra = Literal["scalar", "channel", "full"]


def output_buffers(task: Task) -> tuple[str, ...]:
    """The last buffers of a launch that stores a task's results."""
    return (task.output.buffer, *task.epilogue.buffers)


class Output:
    """A kernel's output buffer, with the epilogue and the extras that lead to it."""

    def __init__(self, k: Builder, epilogue: Epilogue, position: int) -> None:
        """`position` is where `output_buffers` start among the launch's."""
        self._k, self._epilogue = k, epilogue
        self._target = k.buffer(position, epilogue.dtype)
        given = {line.operand: line.dtype for line in epilogue.body if isinstance(line, Given)}
        self._extras = [
            (kind, k.buffer(position + 1 + at, given.get(at, FLOAT)))
            for at, kind in enumerate(epilogue.extras)
        ]
        self._by_reciprocal = _reciprocal_quotients(epilogue)
        self._fused = _multiply_adds(epilogue) if epilogue.dtype.kind != "f" else {}
        self._lines: dict[Extra, list[Instruction]] = _by_variation(epilogue)
        self._values = self._apply("scalar", {}, lambda extra: extra.load())

    def channels(self, first: Value, mask: Value | None = None) -> Callable[[Value, Value], None]:
        """A function that stores a vector of these channels at an offset, for any pixel."""
        lanes = self._k.lanes
        fixed = self._apply("channel", self._values, lambda x: (x + first).load(lanes, mask))

        def store(result: Value, offset: Value) -> None:
            values = self._apply("full", fixed, lambda x: (x + offset).load(lanes, mask), result)
            (self._target + offset).store(values[self._epilogue.result].splat(lanes), mask)

        return store

    def prefetch(self, offset: Value) -> None:
        for buffer in (self._target, *(extra for kind, extra in self._extras if kind == "full")):
            (buffer + offset).prefetch()

    def _apply(
        self,
        kind: Extra,
        earlier: Mapping[int, Value],
        read: Callable[[Pointer], Value],
        result: Value | None = None,
    ) -> dict[int, Value]:
        """The earlier values, with those that vary as this kind of extra does."""
        values = dict(earlier)
        for line in self._lines[kind]:
            match line:
                case Given(operand=None):
                    values[line.id] = cast("Value", result)
                case Given(operand=int(at)):
                    values[line.id] = read(self._extras[at][1])
                case Number():
                    values[line.id] = self._k.number(line.value, line.dtype)
                case Parameter():
                    values[line.id] = self._k.parameter(line.position, line.dtype)
                case Apply(function="add") if terms := self._fused.get(line.id):
                    values[line.id] = self._k.fma(*(values[at] for at in terms))
                case Apply():
                    values[line.id] = self._call(line, [values[at] for at in line.args])
        return values

    def _call(self, line: Apply, operands: Sequence[Value]) -> Value:
        k = self._k
        if line.id in self._by_reciprocal:
            return operands[0] * (1.0 / operands[1])
        # An integer cannot hold NaN, so x86 is spared the instructions that would keep it.
        saturates = self._epilogue.dtype.kind != "f" and k.target.machine == "x86_64"
        if saturates and line.function in ("min", "max"):
            return (k.min if line.function == "min" else k.max)(*operands)
        return functions.apply(line.function, operands, line.dtype)


def _by_variation(epilogue: Epilogue) -> dict[Extra, list[Instruction]]:
    """The lines that are the same for all results, those for each channel, and the rest."""
    kinds: tuple[Extra, ...] = ("scalar", "channel", "full")
    ranks: dict[int, int] = {}
    for line in epilogue.body:
        if isinstance(line, Given):
            kind = "full" if line.operand is None else epilogue.extras[line.operand]
            ranks[line.id] = kinds.index(kind)
        else:
            ranks[line.id] = max((ranks[at] for at in getattr(line, "args", ())), default=0)
    body = epilogue.body
    return {kind: [line for line in body if kinds[ranks[line.id]] == kind] for kind in kinds}


def _multiply_adds(epilogue: Epilogue) -> dict[int, tuple[int, ...]]:
    """For each sum of a float product and another value: the two factors, and that value."""
    calls = [line for line in epilogue.body if isinstance(line, Apply) and line.dtype == FLOAT]
    products = {line.id: line.args for line in calls if line.function == "mul"}
    sums = (line for line in calls if line.function == "add" and line.args[0] in products)
    return {line.id: (*products[line.args[0]], line.args[1]) for line in sums}


def _reciprocal_quotients(epilogue: Epilogue) -> set[int]:
    """Divisions by a plain number that only `erf` reads, as in GELU. A reciprocal does for them."""
    calls = [line for line in epilogue.body if isinstance(line, Apply)]
    numbers = (line for line in epilogue.body if isinstance(line, Number))
    plain = {line.id for line in numbers if 1e-9 < abs(line.value) < 1e9}
    exact = {arg for line in calls if line.function != "erf" for arg in line.args}
    quotients = {line.id for line in calls if line.function == "div" and line.args[1] in plain}
    return quotients - exact - {epilogue.result}
