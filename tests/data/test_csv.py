"""CSV files as people save them. The reads are called here, with no runtime."""

import gc
import gzip

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pyarrow import csv as arrow

from localray import data
from localray.data import blocks, csv

CLEAN = 'name,city,score\nAda,"Köln, DE",1.5\nBo,"two\n\n;;\nlines",2.25\nCy,,3\n'
SEMICOLONS = 'name;city;score\nAda;Köln, DE;1.5\nBo;"two\n\n;;\nlines";2.25\nCy;;3\n'
ROWS = [
    {"name": "Ada", "city": "Köln, DE", "score": 1.5},
    {"name": "Bo", "city": "two\n\n;;\nlines", "score": 2.25},
    {"name": "Cy", "city": "", "score": 3.0},
]


@pytest.fixture
def read(tmp_path):
    def read(content, name="a.csv", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        reads, _ = data.read_csv(path, **options)._source.plan(1)
        return [row for each in reads for row in blocks.to_rows(each())]

    gc.freeze()  # Arrow scans all other objects in every read, and pytest has a great many.
    yield read
    gc.unfreeze()


@pytest.fixture
def tiny_blocks(monkeypatch):
    monkeypatch.setattr(csv, "BLOCK_SIZE", 8)
    monkeypatch.setattr(csv, "_SAMPLE", 16)


def ends(text, ending):
    return text.replace("\n", ending).replace(f"{ending * 2};;{ending}", "\n\n;;\n")


SAVED = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "UTF-16": CLEAN.encode("utf-16"),
    "semicolons": SEMICOLONS,
    "decimal commas": SEMICOLONS.replace(".", ","),
    "tabs": SEMICOLONS.replace(";", "\t").replace("\n\t\t\n", "\n;;\n"),
    "Excel's hint": "sep=;\r\n" + SEMICOLONS,
    "CRLF": ends(CLEAN, "\r\n"),
    "CR": ends(CLEAN, "\r"),
    "no last newline": CLEAN.rstrip(),
    "blank lines": "\n" + CLEAN.replace("\nBo", "\n\n  \nBo") + "\n\n",
    "blank rows": ",,\n" + CLEAN.replace("\nBo", "\n,,\r\nBo") + ",,",
    "title": "Scores\n" + CLEAN,
    "padded title": "Scores;;\n;;\n" + SEMICOLONS,
    "several lines above": "Scores, by city\nMade by: Ada\n\n" + CLEAN,
    "an empty last column": CLEAN.replace("e\nA", "e,\nA").replace("5\n", "5,\n")[:-1] + ",\n",
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_file_reads_as_the_clean_one_does(read, content):
    assert read(content) == ROWS
    assert (
        read(gzip.compress(content.encode() if type(content) is str else content), "a.gz") == ROWS
    )


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("", []),
        ("a,b", []),
        ("a\n1\n\n2\n", [{"a": 1}, {"a": 2}]),
        (",a\n0,x\n", [{"": 0, "a": "x"}]),
        ("a,\n0,1\n", [{"a": 0, "": 1}]),
        ("a,b\nNA,NA\n", [{"a": None, "b": None}]),
        ("a,b\nx;y;z,1\n", [{"a": "x;y;z", "b": 1}]),
        ("tags\nx\ny;z\nw\n", [{"tags": "x"}, {"tags": "y;z"}, {"tags": "w"}]),
        ('size,n\n5" disk,1\n', [{"size": '5" disk', "n": 1}]),
    ],
)
def test_an_odd_but_well_formed_file_is_taken_at_its_word(read, content, rows):
    assert read(content) == rows


def test_a_skipped_title_is_announced(read, caplog):
    read("Scores\n" + CLEAN)

    assert "Skipping the title" in caplog.text
    assert "'Scores'" in caplog.text


@pytest.mark.parametrize(
    ("content", "message", "remedy"),
    [
        (CLEAN.encode("cp1252"), "encoding='cp1252'", arrow.ReadOptions(encoding="cp1252")),
        (CLEAN.encode("utf-16-le"), "utf-16-le", arrow.ReadOptions(encoding="utf-16-le")),
        ("Scores, by city\n" + CLEAN, "line 1.*skip_rows=1", arrow.ReadOptions(skip_rows=1)),
        ("tags\nx;y\nz;w\n", "unclear.*delimiter", arrow.ParseOptions(delimiter=",")),
        ("a;b\nx;1,234\n", "'1,234'.*decimal_point", arrow.ConvertOptions(decimal_point=",")),
        (
            CLEAN + "Total\n",
            "Total\n.*invalid_row_handler",
            arrow.ParseOptions(invalid_row_handler=lambda _: "skip"),
        ),
        ("a,a\n1,2\n", "named 'a'", arrow.ReadOptions(column_names=["a", "b"], skip_rows=1)),
        ('a,b\n1,"x\n2,y\n', "never closed", arrow.ParseOptions(quote_char=False)),
    ],
)
def test_what_is_unclear_is_an_error_whose_remedy_works(read, content, message, remedy):
    with pytest.raises(ValueError, match=rf"a\.csv cannot be read as CSV: .*{message}"):
        read(content)

    assert read(content, **{type(remedy).__name__.replace("Options", "_options").lower(): remedy})


def test_a_workbook_is_named(read):
    with pytest.raises(ValueError, match="workbook"):
        read(b"PK\x03\x04\x14\x00")


@settings(max_examples=100, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.text('a,"\r\né ', max_size=12), max_size=12))
def test_a_large_file_is_cut_only_between_records(read, tiny_blocks, values):
    quoted = ['"x{}"'.format(value.replace('"', '""')) for value in values]
    text = "n,size,text\n" + "".join(f'{n},5" disk,{each}\r\n' for n, each in enumerate(quoted))

    rows = read(text, parse_options=arrow.ParseOptions())

    assert rows == [{"n": n, "size": '5" disk', "text": f"x{v}"} for n, v in enumerate(values)]


def test_the_pieces_of_a_large_file_agree_on_types(read, tiny_blocks):
    start = "code,n\nx,1\n" + "007,1\n" * 9

    assert read(start + "007,1.5\n")[-1] == {"code": "007", "n": 1.5}
    only = arrow.ConvertOptions(include_columns=["n"])
    assert read(start, convert_options=only) == [{"n": 1}] * 10
    with pytest.raises(ValueError, match=r"'n' begins with numbers.*column_types"):
        read(start + "007,many\n")
