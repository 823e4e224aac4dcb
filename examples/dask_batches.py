"""Spread batch inference over Dask workers, with one runtime in each.

    pip install "dask[distributed]"
    python examples/dask_batches.py MODEL.onnx INPUTS.npy OUTPUTS.npy [--scheduler ADDRESS]

The model has one input and one output, both with an open batch size. Without --scheduler the
cluster is two processes on this machine.
"""

import argparse
from pathlib import Path

import numpy as np
from distributed import Client, LocalCluster, WorkerPlugin, get_worker

import moorage

BATCH = 32


class Inference(WorkerPlugin):
    """Only the model's bytes travel. Each worker loads them, those that join later too."""

    name = "inference"

    def __init__(self, model: bytes) -> None:
        self.model = model

    def setup(self, worker) -> None:
        self.runtime = moorage.Runtime(options={"cpu": {"threads": worker.state.nthreads}})
        self.network = self.runtime.load(self.model)

    def teardown(self, worker) -> None:
        self.runtime.close()


def infer(batch: np.ndarray) -> np.ndarray:
    network = get_worker().plugins["inference"].network
    (name,) = network.inputs
    (output,) = network.run({name: batch}).values()
    return output


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("model", "inputs", "outputs"):
        flags.add_argument(name, type=Path)
    flags.add_argument("--scheduler")
    given = flags.parse_args()

    inputs = np.load(given.inputs)
    batches = [inputs[start : start + BATCH] for start in range(0, len(inputs), BATCH)]
    cluster = given.scheduler or LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    )
    with Client(cluster) as client:
        client.register_plugin(Inference(given.model.read_bytes()))
        np.save(given.outputs, np.concatenate(client.gather(client.map(infer, batches))))
        print(f"{len(batches)} batches on {len(client.nthreads())} workers")
    if not given.scheduler:
        cluster.close()


if __name__ == "__main__":
    main()
