"""The memory managers of a training step, for `moorage plan --train`."""

from pathlib import Path

from moorage.cli import files, flags
from moorage.cli.console import print_notice
from moorage.cli.sizes import Sizes
from moorage.errors import unknown
from moorage.formats.load import load
from moorage.runtime.report import ArenaPlan
from moorage.runtime.runtime import Runtime
from moorage.training import SGD, Adam, Trainer

_OPTIMISERS: dict[str, SGD | Adam] = {"sgd": SGD(0.01), "momentum": SGD(0.01, 0.9), "adam": Adam()}


def managers_of(
    runtime: Runtime, model: Path, optimiser: str, backend: str | None, sizes: Sizes
) -> dict[str, ArenaPlan]:
    """With every weight trained, and a mean squared loss, which any output can have."""
    if optimiser not in _OPTIMISERS:
        raise unknown("optimizer", optimiser, _OPTIMISERS)
    fixed = {name: [axis[-1] for axis in shape] for name, shape in sizes.shapes.items()}
    graph = load(model, fixed, extensions=runtime._extensions(None))
    declared = {tensor.name: tensor for tensor in graph.inputs}
    sizes.check_names(declared)
    inputs = sizes.largest(declared)
    shapes = {name: feed.shape for name, feed in files.random_inputs(inputs).items()}
    if not all(tensor.sized for tensor in inputs.values()):
        print_notice(
            "Note", "This is the plan for a batch of 1. Choose another with --shape or --dim."
        )
    with Trainer(
        runtime,
        model,
        loss="mse",
        optimizer=_OPTIMISERS[optimiser],
        backends=flags.backend_list(backend),
        shapes=shapes,
    ) as trainer:
        arenas = trainer.report().arenas
    return {arena.pool: arena for arena in arenas if arena.backend == arenas[0].backend}
