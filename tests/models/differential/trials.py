"""Draws a model for one version of one operator, and compares backends with onnxruntime."""

import copy
import warnings
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import TensorProto, helper

from tests.models.differential import classical, strings  # noqa: F401
from tests.models.differential.graphs import GRAPHS
from tests.models.differential.known import BORROWED, NEWEST_OPSET, excused
from tests.models.differential.nodes import NODES
from tests.support.dice import Dice
from tests.support.models import Builder, assert_close, oracle

ML = "ai.onnx.ml"
BFLOAT16 = helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16)
FLOATS = {"float16": (np.float16, 4e-3), "bfloat16": (BFLOAT16, 2e-2), "double": (np.float64, 1e-4)}
"""onnxruntime has few kernels for these, so it gets the same values in float32."""
OTHERS = {"string": object, "bool": bool} | {
    name: np.dtype(name) for name in ("int8", "uint8", "int32", "int64")
}
ROUNDING = {"QuantizeLinear", "Resize", "Upsample"}
"""Their integers are rounded from floats, whose last bit may tip them by one."""
LOOSELY_TYPED = {"Cast", "LabelEncoder", "TreeEnsemble"}
"""Their attributes must fit their types, which a draw may not, and which onnxruntime misses."""
UNSEEN = {16, 17, 18, 19, 20}
"""The element types that onnxruntime cannot hand to NumPy: bfloat16 and the floats of 8 bits."""


def versions():
    """For each operator that onnx defines, the schema of each version that a model can use."""
    found = defaultdict(dict)
    for schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda s: s.since_version):
        found[schema.name][max(schema.since_version, 1 if schema.domain else 7)] = schema
    return {
        op: {
            opset: schema
            for opset, schema in schemas.items()
            if opset <= NEWEST_OPSET and not schema.deprecated
        }
        for op, schemas in found.items()
    }


VERSIONS = versions()


@dataclass(frozen=True)
class Call:
    """One node's inputs, by position, and its attributes."""

    schema: onnx.defs.OpSchema
    opset: int
    inputs: list
    attributes: dict
    outputs: int

    def twins(self):
        """The positions of the float32 inputs that must have the type of the first."""
        formals = self.schema.inputs
        kinds = [formals[min(i, len(formals) - 1)].type_str for i in range(len(self.inputs))]
        places = [i for i, x in enumerate(self.inputs) if x is not None and kinds[i] == kinds[0]]
        return places if all(_array(self.inputs[i]).dtype == np.float32 for i in places) else []

    def changed(self, places, change):
        inputs = [change(_array(x)) if i in places else x for i, x in enumerate(self.inputs)]
        return replace(self, inputs=inputs)

    def model(self):
        domain = self.schema.domain
        graph, feeds = Builder(17 if domain else self.opset), {}
        graph.opsets[domain] = self.opset
        names = [_fed(graph, feeds, x) if isinstance(x, np.ndarray) else x for x in self.inputs]
        options = {"outputs": self.outputs, "domain": domain, **self.attributes}
        results = graph.node(self.schema.name, *names, **options)
        results = [results] if self.outputs == 1 else results
        if self.attributes.get("to") in UNSEEN:
            results = [graph.Cast(results[0], to=TensorProto.FLOAT)]
        return graph.model(*results), feeds


def _array(value):
    is_floats = isinstance(value, list | float) and np.asarray(value).dtype.kind == "f"
    return np.asarray(value, np.float32 if is_floats else None)


def _fed(graph, feeds, array):
    if array.dtype == object:  # A network's inputs are numbers.
        return graph.constant(array)
    feeds[name := f"x{len(feeds)}"] = array
    return graph.input(name, array.shape, array.dtype)


def _call(d, op):
    """A drawn node, respelt for `d.opset`, where an input may have been an attribute."""
    inputs, options = d.choice(NODES[op])(d, op)
    schema, outputs = VERSIONS[op][d.opset], options.pop("outputs", 1)
    written = onnx.defs.get_schema(op, options.pop("opset", d.opset), schema.domain)
    if len(inputs) > written.max_input:
        written = max(VERSIONS[op].items())[1]
    if len(inputs) <= len(written.inputs):
        options |= {formal.name: x for formal, x in zip(written.inputs, inputs, strict=False)}
        inputs = [options.get(formal.name) for formal in schema.inputs]
    if (op, d.opset) == ("Resize", 11):
        inputs[1:3] = [np.float32([]) if x is None else x for x in inputs[1:3]]
    while inputs and inputs[-1] is None:
        inputs.pop()
    attributes = {
        name: value.tolist() if isinstance(value, np.ndarray) else value
        for name, value in options.items()
        if name in schema.attributes and value is not None
    }
    inputs = [np.asarray(x) if isinstance(x, np.generic) else x for x in inputs]
    return Call(schema, d.opset, inputs, attributes, min(outputs, schema.max_output))


@dataclass(frozen=True)
class Trial:
    """What the backends run, and what onnxruntime runs. The two differ only in precision."""

    op: str
    opset: int
    ours: tuple
    theirs: tuple
    call: Call | None = None
    tolerance: float = 1e-4

    @property
    def inputs(self):
        return self.call.inputs if self.call else list(self.ours[1].values())

    @property
    def attributes(self):
        return self.call.attributes


def draw(op, opset, seed):
    d = Dice(f"{op} {opset} {seed}")
    d.opset = opset
    if op in GRAPHS:
        graph, feeds = Builder(opset), {}
        outputs = GRAPHS[op](d, op, graph, lambda array: _fed(graph, feeds, array))
        return Trial(op, opset, *[(graph.model(*outputs), feeds)] * 2)
    call = _call(d, op)
    domain = call.schema.domain
    if d.random() < 0.15 and (first := _array(call.inputs[0])).ndim:
        batched = [i for i, x in enumerate(call.inputs) if np.shape(x)[:1] == first.shape[:1]]
        call = call.changed(d.pick([0], batched), lambda x: x[:0])
    allowed = sorted(kind[7:-1] for kind in call.schema.inputs[0].types)
    kind = d.choice([name for name in allowed if name in FLOATS | OTHERS] or [None])
    places = call.twins() if d.pick(True, False) and not (kind == "string" and domain) else []
    if places and kind in FLOATS:
        dtype, tolerance = FLOATS[kind]
        call = call.changed(places, lambda x: x.astype(dtype))
        wide = call.changed(places, lambda x: x.astype(np.float32))
        return Trial(op, opset, call.model(), wide.model(), call, tolerance)
    if places and kind:
        call = call.changed(places, lambda x: _recast(x, OTHERS[kind]))
    return Trial(op, opset, call.model(), call.model(), call)


def _recast(array, dtype):
    """Small whole numbers, none of them 0, so that nothing overflows or divides by zero."""
    whole = np.asarray(np.nan_to_num(array * 2).clip(-3, 3).astype(int))
    if dtype is bool:
        return np.asarray(whole > 0)
    whole = np.where(whole == 0, 1, abs(whole) if dtype == np.uint8 else whole)
    return whole.astype(str).astype(object) if dtype is object else whole.astype(dtype)


def _observed(model, expected):
    """The model and its expected results, with sequences and strings turned into numbers."""
    model, wanted = copy.deepcopy(model), {}
    graph = model.graph

    def add(op, *inputs, **attributes):
        graph.node.append(helper.make_node(op, inputs, [f"seen{len(graph.node)}"], **attributes))
        return graph.node[-1].output[0]

    def observe(name, value):
        if isinstance(value, list):
            observe(add("SequenceLength", name), np.array(len(value)))
            for i, item in enumerate(value):
                position = add("Constant", value=onnx.numpy_helper.from_array(np.array(i)))
                observe(add("SequenceAt", name, position), item)
        elif value.dtype == object:
            keys = sorted({*value.flat, "?"})
            if ML not in {entry.domain for entry in model.opset_import}:
                model.opset_import.append(helper.make_opsetid(ML, 2))
            table = {"keys_strings": keys, "values_int64s": range(len(keys))}
            if (ML, 1) in {(entry.domain, entry.version) for entry in model.opset_import}:
                table = {"classes_strings": keys}
            codes = np.array([keys.index(word) for word in value.flat], np.int64)
            observe(add("LabelEncoder", name, domain=ML, **table), codes.reshape(value.shape))
        else:
            wanted[name] = value

    for name, value in expected.items():
        observe(name, value)
    graph.ClearField("output")
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in wanted)
    return model, wanted


def expectation(trial):
    """onnxruntime's outputs, or None if the draw is invalid or it has no kernel for it."""
    try:
        if trial.op in LOOSELY_TYPED:
            onnx.shape_inference.infer_shapes(trial.ours[0], check_type=True, strict_mode=True)
        model, feeds = copy.deepcopy(trial.theirs[0]), trial.theirs[1]
        if older := BORROWED.get((trial.op, trial.opset)):
            model.opset_import[0].version = older
        return oracle(model, feeds)
    except Exception:
        return None


def check(trial, expected, runtime, backends):
    model, feeds = trial.ours
    model, expected = _observed(model, expected)
    with runtime.load(model, backends=backends) as network:
        results = network.run(feeds)
    for name, wanted in expected.items():
        result = results[name]
        if trial.ours[0] != trial.theirs[0] and wanted.dtype == np.float32:
            with np.errstate(over="ignore"):
                result, wanted = (x.astype(result.dtype).astype(float) for x in (result, wanted))
        if wanted.dtype.kind == "f":  # A 1 among the values makes the tolerance absolute too.
            assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype), (
                f"{result.dtype}{result.shape}, not {wanted.dtype}{wanted.shape}"
            )
            result, wanted = np.append(result, 0.1), np.append(wanted, 0.1)
        elif trial.op in ROUNDING and result.shape == wanted.shape:
            result = np.where(abs(result - wanted.astype(int)) <= 1, wanted, result)
        assert_close(result, wanted, trial.tolerance, name)


def differences(op, opset, seeds, runtime, backends):
    """How many draws were compared, and what went wrong with which."""
    compared, faults = 0, {}
    for seed in seeds:
        trial = draw(op, opset, seed)
        if excused(trial) or (expected := expectation(trial)) is None:
            continue
        compared += 1
        try:
            with warnings.catch_warnings(action="ignore"):
                check(trial, expected, runtime, backends)
        except Exception as error:
            faults[seed] = f"{type(error).__name__}: {' '.join(str(error).split()):.250}"
    return compared, faults
