"""CSV files as people save them. The reads are called here, with no runtime."""

import gc
import gzip
import re
from datetime import datetime

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pyarrow import csv as arrow

from localray import data
from localray.data import csv
from localray.data.io import lines, scan
from tests.data.here import read_here, work_of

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
        return read_here(data.read_csv(path, **options))

    gc.freeze()  # Arrow scans all other objects in every read, and pytest has a great many.
    yield read
    gc.unfreeze()


@pytest.fixture
def tiny_blocks(monkeypatch):
    monkeypatch.setattr(lines, "CHUNK_SIZE", 64)
    monkeypatch.setattr(scan, "BLOCK_SIZE", 64)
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
        ("genres\nA|B\nC|D\n", [{"genres": "A|B"}, {"genres": "C|D"}]),
        ("a term\nx; y\nz; w\n", [{"a term": "x; y"}, {"a term": "z; w"}]),
        ("word,\ncat,noun\nrun,verb\n", [{"word": "cat", "": "noun"}, {"word": "run", "": "verb"}]),
        ("a,b\nx\0,1\n", [{"a": "x\0", "b": 1}]),
        ('"a\nb",c\n1,2\n', [{"a\nb": 1, "c": 2}]),
        ('size,n\n5" disk,1\n', [{"size": '5" disk', "n": 1}]),
    ],
)
def test_an_odd_but_well_formed_file_is_taken_at_its_word(read, content, rows):
    assert read(content) == rows


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        ("Scores\n" + CLEAN, "Skipping the title above the header: 'Scores'"),
        ("Report\nname;city\nAda;Rome\n", "Reading one column.*skip_rows=1"),
        ("Report,\nname,city\nAda,Rome\n", "names only one column.*skip_rows=1"),
        ("zip,n\n01234,1\n", "'zip' is read as numbers, and loses leading zeros.*'zip': 'string'"),
        ("n,card\n1,12345678901234567890123\n", "'card' is read as numbers, and loses digits"),
        ("n,pi\n1,3.14159265358979323846\n", "'pi' is read as numbers, and loses digits"),
    ],
)
def test_what_is_only_likely_or_is_lost_is_announced(read, caplog, content, warning):
    read(content)

    assert re.search(warning, caplog.text)


def test_a_file_that_loses_nothing_gets_no_warning(read, caplog):
    read("id,x,day,code\n1234567890123456789,0.30000000000000004,2024-01-05,007\n0,0.5,,x\n")
    as_text = arrow.ConvertOptions(column_types={"zip": "string"})

    assert read("zip\n01234\n", convert_options=as_text) == [{"zip": "01234"}]
    assert not caplog.text


def test_rows_are_skipped_and_named_as_pyarrows_options_say(read):
    text = "junk\na,b\nm,kg\n1,2\n"

    options = arrow.ReadOptions(skip_rows=1, skip_rows_after_names=1)
    assert read(text, read_options=options) == [{"a": 1, "b": 2}]
    options = arrow.ReadOptions(skip_rows=3, autogenerate_column_names=True)
    assert read(text, read_options=options) == [{"f0": 1, "f1": 2}]
    options = arrow.ReadOptions(skip_rows=3, column_names=["x", "y"])
    assert read(text, read_options=options) == [{"x": 1, "y": 2}]


@pytest.mark.parametrize(
    ("content", "message", "remedy"),
    [
        (CLEAN.encode("cp1252"), "encoding='cp1252'", arrow.ReadOptions(encoding="cp1252")),
        (CLEAN.encode("utf-16-le"), "utf-16-le", arrow.ReadOptions(encoding="utf-16-le")),
        ("Scores, by city\n" + CLEAN, "line 1.*skip_rows=1", arrow.ReadOptions(skip_rows=1)),
        ("a, b\tn\nx, y\t5\n", "split evenly.*delimiter", arrow.ParseOptions(delimiter="\t")),
        ("a, m;b, m\n1,5;2,5\n", "split evenly.*delimiter", arrow.ParseOptions(delimiter=";")),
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


def test_the_schema_is_previewed_without_a_run_or_a_warning(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("Scores\n" + CLEAN)

    assert "schema={name: string, city: string, score: " in repr(data.read_csv(tmp_path))
    assert not caplog.text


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


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz"])
@pytest.mark.parametrize(
    ("early", "late", "values"),
    [
        ("007", "7B", ["007", "7B"]),
        ("x", "007", ["x", "007"]),
        ("1", "1.5", [1.0, 1.5]),
        ("", "x", ["", "x"]),
        ("", "3", [None, 3]),
        ("2024-01-02", "2024-01-02 03:00", [datetime(2024, 1, 2), datetime(2024, 1, 2, 3)]),
    ],
)
def test_a_column_has_one_type_whatever_comes_late(read, tiny_blocks, name, early, late, values):
    text = ("\ufeffv,n\n" + f"{early},1\n" * 99 + f"{late},2\n").encode()

    rows = read(gzip.compress(text) if name.endswith("gz") else text, name)

    assert [repr(row["v"]) for row in rows] == [repr(values[0])] * 99 + [repr(values[1])]


def test_a_large_file_is_read_in_ranges_with_only_the_columns_asked_for(tmp_path, tiny_blocks):
    (tmp_path / "a.csv").write_text("n;é\r\n" + "".join(f'{n};"ü;"\r\n' for n in range(99)))
    only = arrow.ConvertOptions(include_columns=["n"])
    dataset = data.read_csv(tmp_path, convert_options=only)

    assert read_here(dataset) == [{"n": n} for n in range(99)]
    assert len(work_of(dataset)) > 10
