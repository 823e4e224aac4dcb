"""The reference has all that a code generator can meet, and its oracle and types are right."""

import dataclasses
import re
import typing

import numpy as np
import pytest

import moorage
from moorage.errors import InputError
from moorage.formats.load import load
from moorage.plugins import Backend, Capabilities, compiler
from moorage.testing import CHECKS, _onnx_cases, run_epilogue, run_nest
from tests.support import ROOT
from tests.support.generator import generator_plugin, nests
from tests.support.models import Builder

REFERENCE = "".join((ROOT / "docs" / page).read_text() for page in ("nests.md", "tasks.md"))
SECTIONS = re.split(r"^#+ ", REFERENCE, flags=re.MULTILINE)


def words(text):
    """Those that are set as code."""
    prose = re.sub(r"^```.*?^```$", "", text, flags=re.MULTILINE | re.DOTALL)
    return set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]*)`", prose))))


def section(name):
    return set().union(*(words(s) for s in SECTIONS if f"`{name}`" in s.partition("\n")[0]))


def members(cls):
    """Its public fields, properties and methods, and the choices of each field."""
    own = [base for base in cls.__mro__ if base not in Backend.__mro__]
    names = {name for base in own for name in vars(base) if not name.startswith("_")}
    for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
        choices = re.findall(r"""["'](\w+)["']""", str(field.type).partition("Literal")[2])
        names |= {field.name, *choices}
    return names


@pytest.mark.parametrize("name", compiler.__all__)
def test_the_reference_has_each_public_name_and_its_members(name):
    value, told = getattr(compiler, name), section(name)
    assert name in words(REFERENCE)
    if isinstance(value, type):
        for union in ("Instruction", "Task"):
            if value in typing.get_args(getattr(compiler, union)):
                told |= section(union)
        helpers = {"positions", "reach", "padded"} if name == "Window" else set()  # for formulas
        missing = members(value) - told - helpers
        assert told and not missing, f"docs/nests.md or docs/tasks.md, under `{name}`: {missing}"


def test_each_function_has_a_row_of_its_table():
    (table,) = (each for each in SECTIONS if each.startswith("`Function`"))
    firsts = " ".join(row.split("|")[1] for row in table.splitlines() if row.startswith("|"))
    assert words(firsts) == set(typing.get_args(compiler.Function))


def test_each_check_and_each_capability_is_in_its_table():
    assert set(CHECKS) <= words((ROOT / "docs" / "checking.md").read_text())
    told = words((ROOT / "docs" / "plugins.md").read_text())
    assert {field.name for field in dataclasses.fields(Capabilities)} <= told


def only_node(op, dtype, shape, *more):
    graph = Builder()
    inputs = [graph.input(f"x{at}", *each) for at, each in enumerate([(shape, dtype), *more])]
    (node,) = load(graph.model(y=getattr(graph, op)(*inputs))).nodes
    return node


@pytest.mark.parametrize(
    ("op", "dtype", "more", "has", "lacks"),
    [
        ("Relu", np.float32, [], {"float32", "int64"}, {"float64", "float16"}),
        ("Exp", np.float16, [], {"float16", "float32"}, {"float64"}),
        ("ReduceL2", np.int32, [], {"int32", "float64"}, {"float16"}),
        ("Gather", np.float32, [(("m",), np.int64)], {"int32"}, {"float64"}),
        ("Tile", np.uint8, [((2,), np.int64)], {"uint8"}, {"float32", "float64"}),
    ],
)
def test_a_node_with_open_sizes_tells_the_types_of_its_formulas(op, dtype, more, has, lacks):
    found = compiler.formula_dtypes(only_node(op, dtype, ("n", 5), *more))
    assert found >= has
    assert not found & lacks


def dtypes_in(body):
    for each in body:
        yield each.dtype.name
        yield from dtypes_in(getattr(each, "body", ()))


@pytest.mark.full
def test_no_nest_of_an_operator_has_a_type_that_its_node_did_not_tell():
    with moorage.Runtime(plugins=[]) as runtime:
        runtime.register(plugin := generator_plugin(kinds=()))
        compared = 0
        for cases in _onnx_cases.by_operator().values():
            case = cases[-1].with_weights if len(cases[-1].inputs) > 1 else cases[-1]
            if case.graph and not any(map(plugin.backend.why_not, case.graph.nodes)):
                plugin.backend.programs.clear()
                runtime.load(case.model).unload()
                steps = [step for each in plugin.backend.programs for step in nests(each)]
                used = {name for step in steps for name in dtypes_in(step.data.kernel.body)}
                told = frozenset().union(*map(compiler.formula_dtypes, case.graph.nodes))
                assert used <= told, case.name
                compared += bool(used)
    assert compared > 120


FLOAT = np.dtype(np.float32)


def test_the_oracle_folds_nothing_to_the_identity_and_says_what_is_wrong_with_a_call():
    along = compiler.Address(strides=((0, None),))
    read = compiler.Read(id=0, dtype=FLOAT, operand=1, address=compiler.Address(((1, None),)))
    fold = compiler.Fold(id=1, dtype=FLOAT, function="max", loops=(1,), body=(read,), result=0)
    nest = compiler.Nest(
        rank=1, arguments=2, operands=(FLOAT, FLOAT), body=(fold,), result=1, store=along
    )
    buffers = [np.zeros(2, FLOAT), np.array([1, 5, 3], FLOAT)]
    for arguments, result in (((2, 3), [5, 5]), ((1, 0), [-np.inf, 5]), ((0, 3), [-np.inf, 5])):
        run_nest(nest, arguments, buffers)
        assert buffers[0].tolist() == result
    with pytest.raises(InputError, match="elements 3 to 3 of buffer 1, which has 3"):
        run_nest(nest, (2, 4), buffers)
    with pytest.raises(InputError, match="takes 2 arguments"):
        run_nest(nest, (2,), buffers)


def test_the_oracle_gives_a_generalised_epilogue_its_own_numbers():
    def scaling(factor):
        body = (
            compiler.Given(id=0, dtype=FLOAT, operand=None),
            compiler.Number(id=1, dtype=FLOAT, value=factor),
            compiler.Apply(id=2, dtype=FLOAT, function="mul", args=(0, 1)),
        )
        return compiler.Epilogue(extras=(), body=body, result=2)

    general = compiler.generalise(map(scaling, (-1.5, 2.0, 3.0, 4.0)))
    shared, bits = general[scaling(-1.5)]
    assert run_epilogue(shared, np.array([2, 4], FLOAT), [], bits).tolist() == [-3, -6]
