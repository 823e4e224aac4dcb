"""Train a small classifier of handwritten digits, and export it as ONNX.

    python examples/train_digits.py [--backend cl] [--epochs N] [--output FILE | --demo]

The digits are "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI Machine
Learning Repository, CC BY 4.0). They come with scikit-learn, which this example needs.
"""

import argparse
import math
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from rich.console import Console
from rich.progress import track
from sklearn.datasets import load_digits

import moorage
from moorage.training import Adam, Trainer

BATCH = 32
RATE = 0.005
HELD_OUT = 357
DEMO = Path(moorage.__file__).parent / "cli" / "assets"

NETWORK = """
<ir_version: 8, opset_import: ["" : 17]>
digits (float[batch, 1, 8, 8] input) => (float[batch, 10] logits) {
    edges = Conv<pads = [1, 1, 1, 1]>(input, edge_filters, edge_bias)
    lit_edges = Relu(edges)
    strokes = Conv<pads = [1, 1, 1, 1]>(lit_edges, stroke_filters, stroke_bias)
    lit_strokes = Relu(strokes)
    pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(lit_strokes)
    features = Flatten(pooled)
    logits = Gemm<transB = 1>(features, class_filters, class_bias)
}
"""
LAYERS = {"edge": (16, 1, 3, 3), "stroke": (32, 16, 3, 3), "class": (10, 32 * 4 * 4)}


def untrained(random):
    model = onnx.parser.parse_model(NETWORK)
    for layer, shape in LAYERS.items():
        filters = random.normal(0, math.sqrt(2 / math.prod(shape[1:])), shape)
        for name, value in ((f"{layer}_filters", filters), (f"{layer}_bias", np.zeros(shape[0]))):
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(value), name))
    return model


def digits(random):
    """The images, from 0 to 1, and their labels: one pair to learn from, and one held out."""
    data = load_digits()
    order = random.permutation(len(data.target))
    images, labels = np.float32(data.images[order, None] / 16), data.target[order]
    return (images[HELD_OUT:], labels[HELD_OUT:]), (images[:HELD_OUT], labels[:HELD_OUT])


def train(trainer, images, labels, epochs, random):
    for epoch in track(range(epochs), "Training", console=Console(stderr=True)):
        trainer.lr = RATE * (1 - epoch / epochs)
        for batch in random.permutation(len(labels)).reshape(-1, BATCH):
            trainer.step({"input": images[batch]}, labels[batch])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--epochs", type=int, default=15)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--output", type=Path, default="trained.onnx")
    where.add_argument("--demo", action="store_true", help="make the files of `moorage demo`")
    given = parser.parse_args()
    output = DEMO / "digits.onnx" if given.demo else given.output

    random, backends = np.random.default_rng(0), [given.backend]
    learnt, (images, labels) = digits(random)
    with moorage.Runtime() as runtime:
        settings = {"loss": "cross_entropy", "optimizer": Adam(RATE), "backends": backends}
        with Trainer(runtime, untrained(random), **settings) as trainer:
            train(trainer, *learnt, given.epochs, random)
            trainer.export(output)
            print(trainer.report())
        logits = runtime.load(output, backends=backends).run({"input": images})["logits"]
    accuracy = np.mean(logits.argmax(axis=1) == labels)
    print(f"{accuracy:.1%} of {len(labels)} held-out digits are right. The model is in {output}.")
    if given.demo:
        firsts = np.stack([np.flatnonzero(labels == digit)[:2] for digit in range(10)], 1).ravel()
        np.savez_compressed(DEMO / "digits.npz", images=images[firsts], labels=labels[firsts])


if __name__ == "__main__":
    try:
        main()
    except moorage.MoorageError as error:
        sys.exit(str(error))
