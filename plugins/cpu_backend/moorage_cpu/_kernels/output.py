"""The end of every tuned kernel: apply the epilogue to a vector of results, and store it."""

from collections.abc import Callable

from moorage.plugins.compiler import Apply, Epilogue, Given, Number, Parameter, Task
from moorage_cpu._jit import functions
from moorage_cpu._jit.builder import Builder
from moorage_cpu._jit.values import Value


def output_buffers(task: Task) -> tuple[str, ...]:
    """The last buffers of a launch that stores a task's results."""
    return (task.output.buffer, *task.epilogue.buffers)


class Output:
    def __init__(self, k: Builder, epilogue: Epilogue, position: int) -> None:
        """`position` is where `output_buffers` start among the launch's."""
        self._k, self._epilogue = k, epilogue
        self._target = k.buffer(position)
        extras = enumerate(epilogue.extras, position + 1)
        self._extras = [(kind, k.buffer(at)) for at, kind in extras]
        given = (line for line in epilogue.body if isinstance(line, Parameter))
        self._parameters = {line.id: k.parameter(line.position, line.dtype) for line in given}
        self._smoothed = _smoothed_quotients(epilogue)

    def channels(self, first: Value, mask: Value | None = None) -> Callable[[Value, Value], None]:
        """A function that stores a vector of these channels at an offset, for any pixel."""
        lanes = self._k.lanes
        fixed = {
            at: (extra + first).load(lanes, mask) if kind == "channel" else extra.load()
            for at, (kind, extra) in enumerate(self._extras)
            if kind != "full"
        }

        def store(result: Value, offset: Value) -> None:
            given: dict[int | None, Value] = {None: result}
            for at, (_, extra) in enumerate(self._extras):
                given[at] = fixed[at] if at in fixed else (extra + offset).load(lanes, mask)
            (self._target + offset).store(self._apply(given).splat(lanes), mask)

        return store

    def prefetch(self, offset: Value) -> None:
        for buffer in (self._target, *(extra for kind, extra in self._extras if kind == "full")):
            (buffer + offset).prefetch()

    def _apply(self, given: dict[int | None, Value]) -> Value:
        values: dict[int, Value] = {}
        for line in self._epilogue.body:
            match line:
                case Given():
                    values[line.id] = given[line.operand]
                case Number():
                    values[line.id] = self._k.number(line.value, line.dtype)
                case Parameter():
                    values[line.id] = self._parameters[line.id]
                case Apply(function="div") if line.id in self._smoothed:
                    values[line.id] = values[line.args[0]] * (1.0 / values[line.args[1]])
                case Apply():
                    operands = [values[argument] for argument in line.args]
                    values[line.id] = functions.apply(line.function, operands, line.dtype)
        return values[self._epilogue.result]


def _smoothed_quotients(epilogue: Epilogue) -> set[int]:
    """Divisions by a plain number that only `erf` reads, as in GELU. A reciprocal does for them."""
    calls = [line for line in epilogue.body if isinstance(line, Apply)]
    numbers = (line for line in epilogue.body if isinstance(line, Number))
    plain = {line.id for line in numbers if 1e-9 < abs(line.value) < 1e9}
    exact = {arg for line in calls if line.function != "erf" for arg in line.args}
    quotients = {line.id for line in calls if line.function == "div" and line.args[1] in plain}
    return quotients - exact - {epilogue.result}
