"""A Moorage backend that hands whole subgraphs to an engine with memory of its own."""

from dataclasses import replace
from types import MappingProxyType

import moorage
from moorage.errors import BackendError
from moorage.plugins import (
    Backend,
    Capabilities,
    Option,
    Prepared,
    Program,
    Rejected,
    Step,
    Subgraph,
)

MOORAGE_API_VERSION = 1
DTYPES = frozenset({"bool", "float16", "float32", "float64", "int8", "int32", "int64", "uint8"})


class OnnxRuntime(Backend):
    id = "onnxruntime"
    options = MappingProxyType(
        {
            "threads": Option(type=int, default=1, minimum=1, per_load=True, help="For each run."),
            "leave": Option(type=str, default="", help="Operators to leave to others: 'Conv,Add'."),
        }
    )

    def open(self, options):
        try:
            import onnxruntime  # here, so that a runtime that never uses it does not pay for it
        except ImportError as error:
            raise BackendError(f"{error}. Run `pip install onnxruntime`.") from error
        self.engine = onnxruntime
        self.left = options["leave"].split(",")

    def why_not(self, node):
        if node.op in self.left:
            return "the option `leave` names it"
        if node.op == "ConvInteger" and node.input(3) and node.input(3).shape not in ((), (1,)):
            return "it takes one zero point for all channels"  # and says so only in a run
        for tensor in (*node.reads, *node.writes):
            if tensor.dtype is None or tensor.dtype.name not in DTYPES:
                return f"{tensor.name!r} is {tensor.dtype}"
        try:
            self.session(alone(node), threads=1)
        except Exception as error:  # onnxruntime's errors share no narrower base
            return str(error)
        return None

    def prepare(self, subgraph, options):
        """The session keeps the weights, so there are no constants to declare."""
        try:
            return Prepared(data=(subgraph, self.session(subgraph, options["threads"])))
        except Exception as error:
            raise Rejected({node.name: str(error) for node in subgraph.nodes}) from error

    def specialise(self, prepared, tensors):
        """One step does it all, and only the tensors at the boundary need buffers."""
        subgraph, session = prepared.data
        inputs = [tensors[tensor.name] for tensor in subgraph.inputs]
        outputs = [tensors[tensor.name] for tensor in subgraph.outputs]
        step = Step(
            label="session",
            nodes=tuple(node.name for node in subgraph.nodes),
            reads=tuple(tensor.name for tensor in inputs),
            writes=tuple(tensor.name for tensor in outputs if tensor.sized),
        )
        sized = [tensor for tensor in inputs + outputs if tensor.sized]
        buffers = {tensor.name: tensor.nbytes for tensor in sized}
        return Program(steps=(step,), buffers=buffers, reads_back=True, data=(session, sized))

    def bind(self, program, memory):
        session, sized = program.data
        (step,) = program.steps
        arrays = {t.name: memory[t.name].array(t.dims, t.dtype) for t in sized}
        feeds = {name: arrays[name] for name in step.reads}
        names = [output.name for output in session.get_outputs()]

        def run():
            results = dict(zip(names, session.run(names, feeds), strict=True))
            for name in step.writes:
                arrays[name][...] = results.pop(name)
            return results  # those whose shapes depend on the data

        return run

    def session(self, subgraph, threads):
        settings = self.engine.SessionOptions()
        settings.intra_op_num_threads = threads
        settings.log_severity_level = 4
        model = subgraph.to_onnx().SerializeToString()
        return self.engine.InferenceSession(model, settings, providers=["CPUExecutionProvider"])


def alone(node):
    """A subgraph of one node whose weights are inputs, so that asking about it reads none."""
    inputs = {tensor.name: replace(tensor, data=None) for tensor in node.reads}
    return Subgraph((node.with_tensors(inputs),), tuple(inputs.values()), tuple(node.writes))


@moorage.hookimpl
def moorage_backends():
    return [OnnxRuntime()]


@moorage.hookimpl
def moorage_capabilities(backend):
    return Capabilities(
        dtypes=DTYPES,
        async_execution=True,
        non_const_weights=True,
        managed_memory=False,
        extras={"onnxruntime": backend.engine.__version__},
    )
