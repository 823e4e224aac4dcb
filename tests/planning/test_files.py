import csv
import re
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moorage.errors import FileError, InputError
from moorage.planning import Buffer, plan, read_csv, write_csv, write_svg

HEADER = "id,lower,upper,size\n"
PLAIN = HEADER + "é,0,3,1024\nb,1,5,1500000\n"
BUFFERS = [Buffer("é", 0, 3, 1024), Buffer("b", 1, 5, 1_500_000)]
SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "buffers.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_csv(path)

    return read


@pytest.fixture
def draw(tmp_path):
    def draw(buffers, **options):
        write_svg(tmp_path / "plan.svg", buffers, plan(buffers, "bump"), **options)
        return ElementTree.parse(tmp_path / "plan.svg").getroot()

    return draw


@pytest.mark.parametrize(
    "content",
    [
        *(PLAIN.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252")),
        *(PLAIN.replace(",", delimiter) for delimiter in (";", "\t", "|", " , ")),
        *(PLAIN.replace("\n", newline) for newline in ("\r\n", "\r", "\n\n", ",,\n,,,\n")),
        *(PLAIN.replace("1024", cell) for cell in ("1024.0", '"1,024"', "1 024", "1.024e3")),
        "sep=;\n" + PLAIN.replace(",", ";").replace("1500000", "1.500.000,00"),
        "My buffers\n\n" + PLAIN + "# the end\n",
        "```\n" + PLAIN + "```",
        PLAIN + HEADER,
        PLAIN + "Total,1,8,1501024\n",
        PLAIN + "Sum,,,1501024\n",
        "Size (bytes),note,UPPER,ID,Lower,alignment\n1024,x,3,é,0,\n1500000,,5,b,1,1\n",
        "buffer_id,start,end,size\né,0,2,1024\nb,1,4,1500000\n",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(read, content):
    assert read(content) == BUFFERS


def test_a_buffer_may_be_named_total(read):
    assert read(PLAIN + "total,4,6,8\n")[-1] == Buffer("total", 4, 6, 8)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (PLAIN + "\nb,0,1,8\n", "Line 5: duplicate id 'b', first on line 3"),
        (HEADER + '"two\nlines",0,1,8\nc,0,1,-8\n', "Line 4: Buffer 'c' has a negative size"),
        (HEADER + "c,3,1,8\n", "Line 2: Buffer 'c' ends before it starts"),
        (HEADER + "c,0,1,8.5\n", "Line 2: size must be a whole number, not '8.5'"),
        (HEADER + "c,0,1,1.024\n", "may mark thousands or decimals"),
        (HEADER + "c,0,1,1.05E+06\n", "may be rounded"),
        (HEADER + "c,0,1,1,024\n", "Line 2: it has 5 cells"),
        (HEADER + "c,0,1\n", "Line 2: size is empty"),
        (HEADER + ",0,1,8\n", "Line 2: id is empty"),
        (HEADER + "c,0,1," + "9" * 5000, "too long"),
        ('lower,upper,size,id\n0,1,8,"a\n0,1,8,b\n', "Line 2: a quotation mark is never closed"),
        ("id,lower,size\n", "Line 1: the header lacks upper"),
        ("id,lower,upper,end,size\n", "two columns give upper"),
        ("a,0,1,8\n", "no header"),
        ("", "no header"),
        (b"PK\x03\x04\0\0", "not a text file"),
    ],
)
def test_a_bad_table_is_refused_with_its_line(read, content, complaint):
    with pytest.raises(InputError, match=r"buffers\.csv.*" + re.escape(complaint)):
        read(content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileError, match=r"nowhere\.csv"):
        read_csv(tmp_path / "nowhere.csv")


def test_the_output_adds_offsets_and_keeps_formulas_as_text(tmp_path):
    buffers = [Buffer("=1+1", 0, 2, 8), Buffer("a;@b", 1, 3, 4, 16), Buffer("-7", -1, 0, 1)]
    write_csv(tmp_path / "out.csv", buffers, plan(buffers, "wic"))
    assert (tmp_path / "out.csv").read_text().splitlines() == [
        "id,lower,upper,size,alignment,offset",
        "'=1+1,0,2,8,1,0",
        '"a;@b",1,3,4,16,16',
        "-7,-1,0,1,1,0",
    ]


def test_control_characters_are_written_as_text(tmp_path):
    names = ["\x1b[2J", r"\x1b[2J", "\0\\\x9b\u202e\udc80", "=\a", "naïve\u200c\xa0word"]
    buffers = [Buffer(name, step, step + 1, 8) for step, name in enumerate(names)]
    write_csv(path := tmp_path / "out.csv", buffers, plan(buffers))
    assert path.read_text().splitlines() == [
        "id,lower,upper,size,offset,id_is_escaped",
        r"\x1b[2J,0,1,8,0,1",
        r"\x1b[2J,1,2,8,0,0",
        r"\x00\\\x9b\u202e\udc80,2,3,8,0,1",
        r"'=\x07,3,4,8,0,1",
        "naïve\u200c\xa0word,4,5,8,0,0",
    ]
    with pytest.warns(UserWarning, match="offset is ignored"):
        assert read_csv(path) == buffers


LETTERS = "ab'=+@#\",;| \n\ré\\x1\x1b\0\x1a"


@settings(max_examples=80, deadline=None, derandomize=True)
@given(st.sets(st.text(LETTERS, min_size=1).filter(lambda t: t == t.strip())))
def test_ids_survive_writing_and_reading(names):
    buffers = [Buffer(name, 0, 1, 8) for name in names]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "out.csv")
        write_csv(path, buffers, plan(buffers))
        with pytest.warns(UserWarning, match="offset is ignored"):
            assert read_csv(path) == buffers
        assert all(byte >= 32 or byte == 10 for byte in path.read_bytes())
        with path.open(newline="", encoding="utf-8") as file:
            assert not any(row[0].startswith(("=", "+", "@")) for row in csv.reader(file))


@pytest.mark.parametrize("write", [write_csv, write_svg])
def test_another_problems_plan_is_refused(write, tmp_path):
    with pytest.raises(InputError, match="'b' is not in the plan"):
        write(tmp_path / "out", BUFFERS, plan(BUFFERS[:1]))


def test_bars_are_drawn_to_scale_and_the_peak_stands_out(draw):
    picture = draw([Buffer("a", 0, 1, 100), Buffer("b", 1, 4, 300)])
    a, b = (group.find(f"{SVG}rect").attrib for group in picture.iter(f"{SVG}g"))
    assert float(b["width"]) == 3 * float(a["width"])
    assert float(b["height"]) == 3 * float(a["height"])
    assert float(b["x"]) == float(a["x"]) + float(a["width"])
    assert float(a["y"]) == float(b["y"]) + float(b["height"])
    assert int(b["fill"][1:3], 16) > int(b["fill"][5:], 16)
    assert int(a["fill"][1:3], 16) < int(a["fill"][5:], 16)


def test_names_stay_text_in_the_picture(draw):
    picture = draw([Buffer("</text><script>&\0\ud800", 0, 1, 8)], title='<a href="x">')
    texts = [element.text for element in picture.iter(f"{SVG}text")]
    assert "</text><script>&\ufffd\ufffd" in texts
    assert '<a href="x">' in texts
    assert not list(picture.iter(f"{SVG}script"))


@pytest.mark.parametrize("count", [0, 1000])
def test_every_buffer_has_a_tooltip_but_slivers_have_no_label(draw, count):
    picture = draw([Buffer(f"t{index}", index, index + 2, 64) for index in range(count)])
    assert len(list(picture.iter(f"{SVG}title"))) == count
    assert len(list(picture.iter(f"{SVG}text"))) < 40
