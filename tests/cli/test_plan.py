import csv
import json
from importlib.resources import files
from xml.etree import ElementTree

import pytest

from moorage.cli import main
from tests.planning.cases import ABOVE_THE_BOUND, jigsaw
from tests.support.packages import install

DIGITS = files("moorage.cli") / "assets" / "digits.onnx"
TABLE = "size,id,upper,lower\n100,in,2,0\n300,[red]mid\x1b[2J,3,1\n50,out,4,2\n"


@pytest.fixture
def moorage_plan(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder that holds `in.csv`, and returns (status, out, err)."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.csv").write_text(TABLE)

    def run(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main(["plan", *map(str, arguments)])
        return stopped.value.code, *capsys.readouterr()

    return run


def save(path, buffers):
    rows = (f"{b.id},{b.lower},{b.upper},{b.size}" for b in buffers)
    path.write_text("\n".join(["id,lower,upper,size", *rows]))
    return path


def test_a_table_gets_its_size_peak_and_comparison(moorage_plan):
    status, out, err = moorage_plan("in.csv")
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert (status, err) == (0, "")
    assert {"size 400 bytes", "lower bound 400 bytes", "waste 0.00%"} <= set(lines)
    assert "[red]mid\\x1b[2J 300 75% [1, 3)" in lines
    assert "bump 450 12.50%" in lines


def test_the_files_hold_the_plan_that_json_reports(moorage_plan, tmp_path):
    _, out, _ = moorage_plan("in.csv", "--capacity=1KiB", "-o", "o.csv", "--plot=o.svg", "--json")
    result = json.loads(out)
    assert (result["size"], result["lower_bound"], result["capacity"]) == (400, 400, 1024)
    with (tmp_path / "o.csv").open() as file:
        written = {row["id"]: int(row["offset"]) for row in csv.DictReader(file)}
    assert written == {name.replace("\x1b", r"\x1b"): at for name, at in result["offsets"].items()}
    assert len(ElementTree.parse(tmp_path / "o.svg").findall(".//{*}title")) == 3


def test_a_model_is_planned_for_the_shape_given(moorage_plan, tmp_path):
    (tmp_path / "model").write_bytes(DIGITS.read_bytes())
    _, one, note = moorage_plan("model", "--backend=reference", "--json")
    _, many, _ = moorage_plan(DIGITS, "--backend=reference", "--shape=input=16x1x8x8", "--json")
    assert "input=1x1x8x8" in note
    assert json.loads(many)["lower_bound"] == 16 * json.loads(one)["lower_bound"] > 0


def test_impossible_and_not_found_are_told_apart(moorage_plan, tmp_path):
    status, out, err = moorage_plan(save(tmp_path / "a.csv", ABOVE_THE_BOUND), "--capacity=4")
    assert (status, out, "impossible" in err, "time limit" in err) == (1, "", True, False)
    hard = save(tmp_path / "b.csv", jigsaw(0, pieces=200))
    status, out, err = moorage_plan(hard, "--capacity=1024", "--time-limit=1e-6", "-o", "o.csv")
    assert (status, out, "impossible" in err, "time limit" in err) == (1, "", False, True)
    assert not (tmp_path / "o.csv").exists()


def test_a_plugins_planner_is_offered_and_checked(moorage_plan, tmp_path, monkeypatch):
    hook = """
    @moorage.hookimpl
    def moorage_planners():
        return {
            "spaced": lambda buffers: {b.id: 1000 * b.lower for b in buffers},
            "piled": lambda buffers: {b.id: 0 for b in buffers},
        }
    """
    install(tmp_path, "planners", hook)
    monkeypatch.syspath_prepend(tmp_path)
    status, out, err = moorage_plan("in.csv", "--strategy=spaced", "--json")
    assert (status, json.loads(out)["size"]) == (0, 2050)
    assert "piled is left out" in err and "overlap" in err


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["nowhere.csv"], "Cannot read 'nowhere.csv'"),
        (["in.csv", "--strategy=firstfit"], "Did you mean 'first-fit'"),
        (["in.csv", "--strategy=bump", "--capacity=400"], "'bump' needs 450 bytes"),
        (["in.csv", "--capacity=lots"], "not a size"),
        (["in.csv", "--output=./in.csv"], "different files"),
        (["in.csv", "--plot=no/folder.svg"], "Cannot write"),
        (["in.csv", "--shape=x=1"], "for models"),
    ],
)
def test_a_mistake_gets_one_message(moorage_plan, tmp_path, arguments, complaint):
    status, out, err = moorage_plan(*arguments)
    assert (status, out, len(err.splitlines())) == (1, "", 1)
    assert complaint in err
    assert (tmp_path / "in.csv").read_text() == TABLE


def test_a_training_step_is_shown_by_manager(moorage_plan):
    def managers(optimizer):
        status, out, _ = moorage_plan(DIGITS, "--train", optimizer, "--backend", "cpu", "--json")
        assert status == 0
        return {name: each["lower_bound"] for name, each in json.loads(out)["managers"].items()}

    plain, adam = managers("sgd"), managers("adam")
    assert set(adam) == {"trainable", "disposable", "layer_scope", "activations"}
    assert adam == plain | {"trainable": 3 * plain["trainable"]}
    _, out, _ = moorage_plan(
        DIGITS, "--train", "adam", "--backend", "cpu", "--manager", "disposable"
    )
    assert "layer_scope" in out
    assert "The disposable manager:" in out
