"""The base class of backends that generate code.

Its methods import the compiler's passes, so that a process which compiles nothing never does.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from moorage.errors import PluginError
from moorage.graph.values import LOWERED_DOMAIN, Array, Node, Subgraph, Tensor
from moorage.plugins._backend import Backend
from moorage.plugins._program import Constant, Prepared, Program

if TYPE_CHECKING:
    from moorage.plugins.compiler._claims import Anchor, Claim, Launch
    from moorage.plugins.compiler._node_tasks import NodeTask
    from moorage.plugins.compiler._tasks import Task

_MAX_INPUTS = 64


class Compiler(Backend):
    """A backend that holds only kernels. Fusion, layouts and steps are decided here.

    A subclass must write `bind`. There each `step.data` is a `Launch`, and `program.data` is a
    `Compiled`. That alone runs every operator, as nests. `claim`, `pack_weights` and `launches`
    add tuned kernels.
    """

    task_dtypes: Collection[str] = frozenset({"float32"})
    """NumPy's names of the element types that `claim` may be shown. For any other, it is shown
    the same work in float32."""

    weight_dtypes: Collection[str] = frozenset()
    """The values of `Storage.dtype` that its kernels read from a `PanelLayout`.

    With any, anchors have a `storage`, and Gather reads narrow tables and tied weights from such
    panels, in nests that may apply `bitcast`.
    """

    node_kernels: Collection[str] = frozenset()
    """The operators, among TopK, RoiAlign and the parts of `counts`, that `node_launches` does."""

    task_features: Collection[str] = frozenset()
    """What its kernels can do besides: "rms" for `LayerNorm`, and "shared_heads", "half_cache" and
    "zero_for_nan" for `Attention`. `claim` is shown no anchor that needs another."""

    def claim(self, anchor: Anchor, options: Mapping[str, Any]) -> Claim | None:
        """The terms of a tuned kernel for this anchor; None leaves it to nests."""
        return None

    def pack_weights(self, note: Hashable, weights: Array) -> Array:
        """Make the array that a claim's `Packing` promised.

        `weights` is float32, in the shape of `Anchor.weights`, and may not be contiguous. For
        an anchor with a `weight_range` it is int16, less the zero points.
        """
        raise PluginError(
            f"{type(self).__name__}.claim returned a Packing, so it needs a method `pack_weights`."
        )

    def launches(self, task: Task, options: Mapping[str, Any]) -> Sequence[Launch] | None:
        """The launches that do a claimed task, in order; None leaves these shapes to nests.

        Equal tasks of one program are asked for once. Compile in `bind`, not here.
        """
        return None

    def node_launches(self, task: NodeTask) -> Sequence[Launch] | None:
        """The launches that do a node of `node_kernels`; None leaves it to its formulas."""
        return None

    def why_not(self, node: Node) -> str | None:
        """A subclass adds its own refusals, such as dtypes that its device lacks."""
        from moorage.graph.loops import is_loop
        from moorage.graph.meaning import undefined

        if is_loop(node) or (node.domain == LOWERED_DOMAIN and node.op in self.node_kernels):
            return None
        if len(node.inputs) > _MAX_INPUTS and node.op != "Concat":
            return f"one kernel cannot read more than {_MAX_INPUTS} inputs"
        return undefined(node)

    def prepare(self, subgraph: Subgraph, options: Mapping[str, Any]) -> Prepared:
        from moorage.plugins.compiler._answers import check_declarations, checked_claim
        from moorage.plugins.compiler._fusion import Fuser
        from moorage.plugins.compiler._schedule import prepare

        check_declarations(self)

        def claim(anchor: Anchor) -> Claim | None:
            declared = anchor.features.issubset(self.task_features)
            return checked_claim(self, anchor, self.claim(anchor, options)) if declared else None

        return prepare(subgraph, Fuser(claim, self.task_dtypes, self.weight_dtypes), options)

    def pack(self, constant: Constant, value: Array) -> Array:
        from moorage.plugins.compiler._fusion import PackedWeights
        from moorage.plugins.compiler._panel_constants import PanelConstant

        how = constant.packing
        if isinstance(how, PanelConstant):
            return how.pack(value)
        if not isinstance(how, PackedWeights):
            return value
        weights = how.pattern.weights(how.pattern.widened(value))
        return self.pack_weights(how.packing.note, weights) if how.packing else weights

    def specialise(self, prepared: Prepared, tensors: Mapping[str, Tensor]) -> Program:
        from moorage.plugins.compiler._answers import checked_launches
        from moorage.plugins.compiler._steps import StepWriter

        def of_task(task: Task) -> Sequence[Launch] | None:
            answer = self.launches(task, prepared.data.options)
            return checked_launches(self, "launches", [task.output.buffer], answer)

        def of_node(task: NodeTask) -> Sequence[Launch] | None:
            outputs = [view.buffer for view in task.outputs]
            return checked_launches(self, "node_launches", outputs, self.node_launches(task))

        whole = dict.fromkeys(self.node_kernels, of_node)
        return StepWriter(prepared.data, tensors, of_task, whole).program()
