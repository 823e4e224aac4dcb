"""Cases for the kernels on tensor cores, and an emulation of those that Oclgrind can run."""

import re
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

from moorage_cl import _dispatch, _driver, _products, _vectors
from moorage_cl._tiles import CORE_TILES
from tests.cl import cases, narrow_cases
from tests.cl.devices import cl_runtime
from tests.support import narrow
from tests.support.models import oracle, random_feeds

_USERS = re.compile(
    r"\b(stage_input|stage_weights|fill|load_fragments|multiply|stash|from_lanes)\("
)
_START = "KERNEL {\n"
_WARP = "local uint posts[GROUP * 6]; Warp state = {posts}, *own_warp = &state;\n"


def _emulating(name):
    """A kernel's file, in which the state of the emulation reaches every function that needs it."""
    if name == "warps":
        return Path(__file__).with_name("warps.cl").read_text()
    text = _dispatch.kernel_file(name)
    if not name.endswith("_cores"):
        return text
    text = _USERS.sub(r"\1(own_warp, ", text)
    text = re.sub(r"^(INLINE \w+ \w+\()own_warp", r"\1Warp *own_warp", text, flags=re.MULTILINE)
    return text.replace(_START, _START + _WARP)


@contextmanager
def emulated():
    """A runtime on Oclgrind. The emulation's own local memory is not held against a kernel."""
    with (
        mock.patch.object(_vectors, "kernel_file", _emulating),
        mock.patch.object(_driver.Kernel, "fits", lambda kernel: True),
        cl_runtime("gpu with tensor cores", device="oclgrind", cache_dir="") as runtime,
    ):
        yield runtime


def in_halves(model):
    return narrow_cases.in_halves(model, random_feeds(model))


def in_tf32(model):
    feeds = random_feeds(model)
    return narrow_cases.Case(model, feeds, oracle(model, feeds), "float32", 2e-3, "tf32")


def quantised():
    model, exact = narrow.product(narrow.Form("uint4", 24, True, np.float16), 100, 37, rows=9)
    feeds = random_feeds(model)
    return narrow_cases.Case(model, feeds, {"y": exact(feeds["x"])}, "int4", 3e-3, "float16")


PRODUCTS = {
    "stem": cases.CASES["stem"],
    "3x3": partial(
        cases.convolution, (1, 24, 5, 4), (24, 24, 3, 3), residual=True, pads=cases.PADS
    ),
    "groups": cases.CASES["groups"],
    "fed weights": cases.CASES["fed weights"],
    "batched product": partial(cases.product, (2, 9, 24), (2, 24, 20), fed=True),
    "gelu layer": cases.gelu_layer,
}
CASES = {
    **{f"float16 {name}": lambda m=make: in_halves(m()) for name, make in PRODUCTS.items()},
    **{f"tf32 {name}": lambda m=make: in_tf32(m()) for name, make in PRODUCTS.items()},
    "4-bit blocks": quantised,
    "rounded images": narrow_cases.CASES["rounded images"],
    "attention": lambda: in_halves(cases.attention(19, 21, 16, masked=False)),
    "masked attention": lambda: in_halves(cases.attention(67, 70, 32, masked=True)),
}
TILES = {
    f"{cores} {'-'.join(map(str, tile[:-1]))}": (cores, tile)
    for cores, tiles in CORE_TILES.items()
    for tile in tiles
}


def check(runtime, name):
    """Run one of `CASES`, or of `TILES`: on a product that passes its edges, and turns its ring."""
    if name in CASES:
        steps = CASES[name]().check(runtime)
    else:
        cores, tile = TILES[name]
        depth = tile.depth * tile.stages + 8
        model = cases.product((tile.rows + 3, depth), (depth, tile.columns - 4))
        with mock.patch.object(_products, "shortlist", lambda *_: (tile,)):
            steps = (in_tf32 if cores == "tf32" else in_halves)(model).check(runtime)
    assert any("tensor cores" in step.label for step in steps), steps
