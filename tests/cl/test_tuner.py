"""The tuner times tiles once, and its file survives whatever is done to it."""

import json
import logging
from pathlib import Path

import pytest

from moorage.errors import InputError
from moorage_cl import _tuner, _tuning_file
from moorage_cl._ranking import ranked
from moorage_cl._tiles import Sizes
from moorage_cl._tuning_file import Choice
from tests.cl.cases import case, product
from tests.cl.devices import agree, backend_of, cl_runtime

MODEL, SIZES = product((8, 32), (32, 32)), Sizes(1, 8, 32, 32)
SAMPLE = Path(__file__).parent / "data" / "tuning-1.json"


@pytest.fixture
def timings(monkeypatch):
    """How many tiles each timing tried. The third always wins."""
    tried = []

    def time_kernels(kernels, device):
        tried.append(count := len(kernels) // _tuner._REPEATS)
        return [abs(position % count - 2) for position in range(len(kernels))]

    monkeypatch.setattr(_tuner, "time_kernels", time_kernels)
    return tried


def only_choice(file):
    (choices,) = json.loads(file.read_text())["devices"].values()
    (choice,) = choices.values()
    return choice


def source_in_use(runtime, **options):
    network = runtime.load(MODEL, backends=["cl"], options={"cl": options})
    *_, source = backend_of(runtime).linker.library._programs
    network.unload()
    return source


def test_a_tuned_network_agrees_and_shows_progress(tmp_path, caplog):
    file = tmp_path / "new" / "tuning.json"
    with caplog.at_level(logging.INFO, "moorage.progress"), cl_runtime() as runtime:
        agree(runtime, MODEL, tuning="rapid", tuning_file=file)
    assert only_choice(file)["level"] == "rapid"
    assert "Tuning OpenCL kernels: 1 of 1" in caplog.messages


def test_the_quickest_tile_is_stored_and_used_without_timing_again(tmp_path, timings):
    file = tmp_path / "tuning.json"
    with cl_runtime(tuning_file=file) as runtime:
        by_rule = source_in_use(runtime)
        assert not file.exists()
        tuned = source_in_use(runtime, tuning="rapid")
        third = ranked(SIZES, backend_of(runtime).device.limits)[2]
    with cl_runtime(tuning_file=file) as runtime:
        assert source_in_use(runtime) == source_in_use(runtime, tuning="rapid") == tuned != by_rule
    assert (timings, only_choice(file)["tile"]) == ([3], list(third))


def test_a_higher_level_tunes_again_and_a_lower_does_not(tmp_path, timings):
    with cl_runtime("avx2", tuning_file=tmp_path / "tuning.json") as runtime:
        for level in ("rapid", "exhaustive", "normal"):
            source_in_use(runtime, tuning=level)
    assert timings == [3, 4]


@pytest.mark.full
@pytest.mark.parametrize("name", ["residual 3x3", "flipped filters", "transposed gemm"])
def test_a_gpu_tunes_with_no_file(name):
    with cl_runtime("gpu", tuning="rapid") as runtime:
        agree(runtime, *case(name))


@pytest.mark.parametrize(("tile", "obeyed"), [("[4, 4, 4,", True), ("[4, 4, 99999,", False)])
def test_a_file_of_format_1_is_obeyed_where_it_names_a_known_tile(tile, obeyed, tmp_path):
    file = tmp_path / "tuning.json"
    with cl_runtime("small gpu", tuning_file=file) as runtime:
        device = backend_of(runtime).device
        text = SAMPLE.read_text().replace("THIS DEVICE", f"{device.name} | {device.driver}")
        file.write_text(text.replace("[4, 4, 4,", tile))
        source = source_in_use(runtime)
    assert ("#define ROWS 4\n#define COLUMNS 4\n" in source) == obeyed


def test_saving_keeps_other_devices_and_better_choices(tmp_path):
    file = tmp_path / "tuning.json"
    _tuning_file.merge(file, "one", {"a": Choice((4,), "normal"), "b": Choice((4,), "rapid")})
    _tuning_file.merge(file, "two", {"a": Choice((6,), "rapid")})
    _tuning_file.merge(file, "one", {"a": Choice((8,), "rapid"), "b": Choice((8,), "normal")})
    assert _tuning_file.read(file, "two") == {"a": ((6,), "rapid")}
    assert _tuning_file.read(file, "one") == {"a": ((4,), "normal"), "b": ((8,), "normal")}


@pytest.mark.parametrize(
    "content",
    [
        b'{"format": 1, "devi',
        b'{"format": 2, "devices": {}}',
        b'{"format": 1, "devices": {"a": {"b": {"level": "best", "tile": 3}}}}',
        b"[" * 100_000,
        b"\xff\x00 somebody's notes",
    ],
    ids=["truncated", "newer", "nonsense", "deep", "foreign"],
)
def test_a_file_that_cannot_be_read_is_left_alone(content, tmp_path, timings):
    file = tmp_path / "tuning.json"
    file.write_bytes(content)
    with pytest.warns(UserWarning, match="tuning") as warned, cl_runtime() as runtime:
        agree(runtime, MODEL, tuning="rapid", tuning_file=file)
    assert all(str(file) in str(warning.message) for warning in warned)
    assert file.read_bytes() == content


def test_a_file_that_cannot_be_written_is_a_warning(tmp_path, timings):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="not saved"), cl_runtime() as runtime:
        agree(runtime, MODEL, tuning="rapid", tuning_file=tmp_path / "file" / "tuning.json")


def test_an_unknown_level_is_refused():
    with cl_runtime() as runtime, pytest.raises(InputError, match="rapid"):
        agree(runtime, MODEL, tuning="rapd")
