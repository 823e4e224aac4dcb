"""Measure, keep the figures in `benchmarks/results/`, and write `docs/performance.md` from them.

    python -m benchmarks.report [WORK...] [--no-measuring]

WORK names a file in that folder, without its suffix. By default it is all that this machine
can measure; the figures of the rest stay as they are.
"""

import argparse
import json
import os
import platform
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from benchmarks.chart import chart
from moorage._files import atomic_write

HERE = Path(__file__).resolve().parent
RESULTS, DOCS = HERE / "results", HERE.parent / "docs"
BESIDE_A_PEER = (
    *("quantised", "quantised_avx2", "weights", "conversation", "loops", "detection"),
    *("untuned", "startup", "tflite", "libraries"),
)
"""Those whose results are rows of `work`, `unit`, `moorage`, `peer`, `peer_name` and `limit`."""
ON_THE_CPU = ("cpu", "camera", "training", "memory", "shapes", "decoding", *BESIDE_A_PEER)
ON_A_GPU = ("gpu", "gpu_float16", "gpu_conversation", "gpu_shapes")
COMMANDS = {
    "gpu_conversation": ["benchmarks.conversation", "int4", "--backend", "cl"],
    "gpu_shapes": ["benchmarks.gpu", "--shapes"],
    "quantised_avx2": ["benchmarks.quantised", "--avx2"],
}
NAMES = {
    "resnet50": "ResNet-50",
    "resnet50-random": "ResNet-50",
    "resnet18": "ResNet-18",
    "mobilenetv2": "MobileNetV2",
    "minilm": "MiniLM, 128 tokens",
    "bert": "BERT-base, 128 tokens",
    "mnist": "MNIST",
    "efficientnet": "EfficientNet-B0",
    "densenet": "DenseNet-121",
    "vit": "ViT-Tiny",
    "unet": "U-Net",
    "ultraface": "UltraFace",
    "yunet": "YuNet",
    "silero_vad": "Silero VAD",
    "ppocr-detection": "PP-OCR detection",
    "ppocr-recognition": "PP-OCR recognition",
    "smollm2": "SmolLM2-135M",
    "whisper-decoder": "Whisper tiny's decoder",
}


def machine():
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    peers = f"onnxruntime {version('onnxruntime')}, PyTorch {version('torch')}"
    cores = len(os.sched_getaffinity(0))
    return f"{found[1] if found else platform.machine()}, {cores} cores; {peers}"


def measure(work):
    """A benchmark that misses a limit exits with 1, and its figures count all the same."""
    command = [sys.executable, "-m", *COMMANDS.get(work, [f"benchmarks.{work}"]), "--json"]
    figures = json.loads(subprocess.run(command, stdout=subprocess.PIPE, cwd=HERE.parent).stdout)
    kept = figures if work in ON_A_GPU else {"machine": machine(), "results": figures}
    save(RESULTS / f"{work}.json", json.dumps(kept, indent=2) + "\n")


def save(path, text):
    with atomic_write(path) as file:
        file.write(text.encode())


def table(headings, rows):
    lines = [headings, ["---", *["---:"] * (len(headings) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def number(value):
    return "" if value is None else f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def ratio(value, limit):
    missed = limit is not None and value > limit
    return [f"{value:.2f}×", "" if limit is None else f"{limit}×" + ", missed" * missed]


def named(work):
    model, *rest = re.split(r"(/|, )", work, maxsplit=1)
    return NAMES[model] + "".join(rest).replace("/", ", batch ")


def cpu_table(rows):
    def cells(row):
        pair = (f"{number(row[side])} {row['unit']}" for side in ("moorage", "onnxruntime"))
        return [named(row["work"]), *pair, *ratio(row["ratio"], row["limit"])]

    return table(["Work", "Moorage", "onnxruntime", "Ratio", "Goal"], map(cells, rows))


def peer_table(rows):
    def cells(row):
        pair = (f"{number(row[side])} {row['unit']}" for side in ("moorage", "peer"))
        ratios = ratio(row["moorage"] / row["peer"], row["limit"])
        return [row["work"], row["peer_name"], *pair, *ratios]

    return table(["Work", "Peer", "Moorage", "The peer", "Ratio", "Goal"], map(cells, rows))


def gpu_table(rows):
    def cells(row):
        sides = ("moorage", "moorage_from_host", "torch_eager", "torch_graph")
        times = (number(row["milliseconds"].get(side)) for side in sides)
        return [named(row["name"]), *times, *ratio(row["ratio"], row["target"])]

    headings = [
        "Work, in ms",
        "Moorage",
        "From host",
        "PyTorch eager",
        "CUDA graph",
        "To eager",
        "Goal",
    ]
    return table(headings, map(cells, rows))


def float16_table(rows):
    def cells(row, side, form):
        times = (number(row["milliseconds"][each]) for each in (side, "torch"))
        error = f"{row['error'][side] / row['error']['torch']:.2f}×"
        work = f"{named(row['name'])}, {form}"
        return [work, *times, *ratio(row["ratio"][side], row["limit"]), error]

    forms = {"float16_file": "a float16 file", "precision": "by `precision`"}
    headings = ["Work, in ms", "Moorage", "CUDA graph", "Ratio", "Goal", "Error over PyTorch's"]
    return table(headings, (cells(row, *form) for row in rows for form in forms.items()))


def training_table(rows):
    def cells(row):
        what = "step, s" if row["unit"] == "seconds" else "peak tensor memory, MiB"
        norms = "folded" if row["form"] == "folded" else "frozen"
        pair = number(row["moorage"]), number(row["pytorch"])
        return [f"Batch norms {norms}: {what}", *pair, *ratio(row["ratio"], row["limit"])]

    return table(["Work", "Moorage", "PyTorch", "Ratio", "Goal"], map(cells, rows))


def memory_tables(figures):
    working = (
        [named(row["model"]), f"{row['mib']:.2f}", f"{row['waste']:.1%}", number(row["limit"])]
        for row in figures["working"]
    )
    taken = (
        [
            str(row["winograd"]),
            number(row["weights_mib"]),
            number(row["extra_mib"]),
            str(row["allocations"]),
        ]
        for row in figures["taken"]
    )
    swaps = (
        [
            f"`{row['allocator']}`",
            number(row["swap_ms"]),
            number(row["copy_ms"]),
            *ratio(row["ratio"], 2),
        ]
        for row in figures["swaps"]
    )
    return {
        "working": table(["Model", "Working memory, MiB", "Over the lower bound", "Goal"], working),
        "taken": table(
            ["`winograd`", "Weights, MiB", "All else, MiB", "Allocations in 100 runs"], taken
        ),
        "swaps": table(["To", "Swap, ms", "Plain copy, ms", "Ratio", "Goal"], swaps),
    }


def stream_tables(kept):
    """The tables of `benchmarks.shapes` or `benchmarks.decoding`, by the kind of their rows."""
    rows = kept["results"]

    def time(row):
        sides = row["moorage"], row["onnxruntime"]
        means = (number(side["mean_ms"]) for side in sides)
        firsts = " and ".join(number(side["first_ms"]) for side in sides)
        apart = firsts, f"{row['ratio_after_first']:.2f}×"
        return [str(row["runs"]), *means, *ratio(row["ratio"], row["limit"]), *apart]

    def added(row):
        ours, goal = row["moorage"], f"{row['limit_ms']}" + ", missed" * row["missed"]
        figure = "{added_ms:.2f} ({low_ms:.2f} to {high_ms:.2f})".format(**ours)
        others = ours["control_ms"], row["onnxruntime"]["added_ms"]
        return [number(ours["run_ms"]), figure, goal, *(f"{each:.2f}" for each in others)]

    def plans(row):
        arena = ratio(row["arena_over_plan"], row["arena_limit"])
        return [*ratio(row["plan_over_bound"], row["plan_limit"]), *arena]

    def of(cells, *headings):
        chosen = (row for row in rows if row["kind"] == cells.__name__)
        return table(headings, ([NAMES[r["model"]].split(",")[0], *cells(r)] for r in chosen))

    totals = "Work, in ms", "Runs", "Moorage", "onnxruntime", "Ratio", "Goal"
    return {
        "machine": kept["machine"],
        "time": of(time, *totals, "The first run of each", "Ratio without it"),
        "added": of(added, "Work, in ms", "A run", "Added", "Goal", "Control", "In onnxruntime"),
        "plans": of(plans, "Work", "Plan over its bound", "Goal", "Arena over plan", "Goal"),
    }


def stream_figures(shapes, decoding):
    (flat,) = (row for row in shapes["results"] if row["kind"] == "flat")
    same = all(row["same_tokens"] for row in decoding["results"] if row["kind"] == "time")
    return {
        "shapes": stream_tables(shapes),
        "flat": flat,
        "decoding": stream_tables(decoding),
        "tokens": "Both sides give the same tokens." if same else "**The tokens differ.**",
    }


def render():
    """The page and the chart, by file name."""
    kept = {path.stem: json.loads(path.read_text()) for path in RESULTS.glob("*.json")}
    cpu, gpu, camera = kept["cpu"]["results"], kept["gpu"]["results"], kept["camera"]["results"]
    timed = [row for row in gpu if "ratio" in row]
    template = (HERE / "performance.md.in").read_text()
    page = template.format(
        machine=kept["cpu"]["machine"],
        cpu=cpu_table(cpu),
        cpu_error=max(row["error"] or 0 for row in cpu),
        device=kept["gpu"]["device"],
        gpu_torch=kept["gpu"]["torch"],
        gpu=gpu_table(timed),
        gpu_error=max(row["error"] for row in gpu),
        float16=float16_table(kept["gpu_float16"]["results"]),
        gpu_tokens=[number(row["moorage"]) for row in kept["gpu_conversation"]],
        camera=camera,
        training=training_table(kept["training"]["results"]),
        beside={work: peer_table(kept[work]["results"]) for work in BESIDE_A_PEER},
        **kept["gpu_shapes"],
        **stream_figures(kept["shapes"], kept["decoding"]),
        **memory_tables(kept["memory"]["results"]),
    )
    groups = {
        "Time on the CPU, over onnxruntime's": [
            (named(r["work"]), r["ratio"]) for r in cpu if r["unit"] == "ms"
        ],
        f"Time on an {kept['gpu']['device']}, over PyTorch's in eager mode": [
            (named(r["name"]), r["ratio"]) for r in timed
        ],
    }
    return {"performance.md": page, "performance.svg": chart(groups)}


def main():
    flags = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    flags.add_argument("work", nargs="*")
    flags.add_argument("--no-measuring", action="store_true")
    given = flags.parse_args()
    possible = (*ON_THE_CPU, *ON_A_GPU) if shutil.which("nvidia-smi") else ON_THE_CPU
    for work in () if given.no_measuring else given.work or possible:
        measure(work)
    for name, text in render().items():
        save(DOCS / name, text)


if __name__ == "__main__":
    main()
