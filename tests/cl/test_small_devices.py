"""Kernels and memory keep within what the strictest drivers allow."""

import ast
import re
from pathlib import Path

import numpy as np
import pytest

import moorage_cl
from moorage.errors import UnsupportedError
from moorage_cl import _driver
from tests.cl.cases import case
from tests.cl.devices import POSES, agree, cl_runtime
from tests.cl.test_device import output_of
from tests.support.models import single

PLUGIN = Path(moorage_cl.__file__).parent
WIDTHS = "(2|3|4|8|16)"
RESERVED = re.compile(
    rf"quad{WIDTHS}?|bool{WIDTHS}|(float|double){WIDTHS}x{WIDTHS}|complex|imaginary|pipe|generic"
)
"""What OpenCL C reserves, and Clang lets pass as a name in version 1.2."""


def test_no_reserved_word_is_a_name_in_a_kernel():
    kernels = [re.sub(r"//.*", "", path.read_text()) for path in PLUGIN.rglob("*.cl")]
    nodes = (node for path in PLUGIN.glob("*.py") for node in ast.walk(ast.parse(path.read_text())))
    texts = [node.value for node in nodes if isinstance(node, ast.Constant)]
    generated = [text for text in texts if isinstance(text, str) and not text.endswith(".")]
    names = set(re.findall(r"\w+", " ".join(kernels + generated)))
    assert {"vload_half", "block_rows"} <= names
    assert not set(filter(RESERVED.fullmatch, names))


@pytest.fixture
def limited_to(monkeypatch):
    """Poses as a device with this limit on arguments, and gives the bytes of each kernel's."""

    def limit(argument_bytes):
        sizes, make = [], _driver.Kernel.__init__

        def record(kernel, entry, buffers, words, group_size, share, table):
            sizes.append(8 * len(buffers) + (8 if table else words.nbytes))
            make(kernel, entry, buffers, words, group_size, share, table)

        monkeypatch.setattr(_driver.Kernel, "__init__", record)
        monkeypatch.setitem(POSES, "limited", POSES["gpu"] | {"argument_bytes": argument_bytes})
        return sizes

    return limit


def sum_of(count):
    """Each input is broadcast in its own way, and so has strides of its own."""
    random = np.random.default_rng(0)
    shapes = [
        (2, 3, 4),
        *(np.where(random.random(3) < 0.7, (2, 3, 4), 1) for _ in range(count - 1)),
    ]
    return single("Sum", *(random.standard_normal(shape, np.float32) for shape in shapes))


@pytest.mark.parametrize(
    ("limit", "make"),
    [(1024, lambda: sum_of(64)), (64, lambda: case("residual 3x3")), (64, lambda: sum_of(3))],
)
def test_arguments_fit_the_devices_limit(limited_to, limit, make):
    sizes = limited_to(limit)
    with cl_runtime("limited") as runtime:
        agree(runtime, *make())
    assert 0 < max(sizes) <= limit


def test_more_buffers_than_a_kernel_can_take_are_refused(limited_to):
    limited_to(32)
    with cl_runtime("limited") as runtime, pytest.raises(UnsupportedError, match="3 at most"):
        agree(runtime, *sum_of(5))


SPLIT = """
import numpy as np, moorage
from tests.support.models import Builder

graph = Builder()
x = graph.input("x", (5120, 1), np.int32)
grid = graph.Add(x, graph.Transpose(x))  # 100 MiB, as are the next two, and all are alive at once
across = graph.CumSum(grid, graph.constant(np.array(1)))
down = graph.CumSum(graph.Mul(across, grid), graph.constant(np.array(0)))
model = graph.model(y=graph.ReduceMax(graph.Max(graph.Sub(down, across), grid), axes=[0]))

values = np.random.default_rng(0).integers(-2, 3, (5120, 1), np.int32)
with moorage.Runtime(plugins=["cl"]) as runtime:
    network = runtime.load(model, backends=["cl"])
    y = network.run({"x": values})["y"]
    print(runtime.backends["cl"].capabilities.max_buffer_bytes)
    print(network.report().memory["cl"].working_bytes)
grid = values + values.T
across = grid.cumsum(1, np.int32)
expected = np.maximum((across * grid).cumsum(0, np.int32) - across, grid).max(0, keepdims=True)
np.testing.assert_array_equal(y, expected)
"""


@pytest.mark.full
def test_a_network_runs_although_its_arena_is_larger_than_any_buffer():
    with cl_runtime() as runtime:
        if "PoCL" not in runtime.backends["cl"].capabilities.extras["driver"]:
            pytest.skip("only PoCL can be told to have little memory")
    largest, working = map(int, output_of(SPLIT, POCL_MEMORY_LIMIT="1").split())
    assert largest == 256 << 20 < working
