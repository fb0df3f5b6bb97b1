"""JSON and text files as people save them. The reads are called here, with no runtime."""

import gzip
import json
from datetime import datetime

import pyarrow as pa
import pyarrow.json
import pytest

from localray import data
from localray.data.io import lines, scan
from tests.data.here import read_here, work_of

ROWS = [{"name": "Zoë\u2028", "tags": [1, 2]}, {"name": "Bo", "tags": None}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def read(tmp_path):
    def read(reader, content, name="a.data", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_here(reader(tmp_path / name, **options))

    return read


SAVED = {
    "lines": LINES,
    "byte-order mark": "\ufeff" + LINES,
    "UTF-16": LINES.encode("utf-16"),
    "CRLF": LINES.replace("\n", "\r\n"),
    "CR": LINES.replace("\n", "\r"),
    "blank lines": "\n" + LINES.replace("\n", "\n \n"),
    "no last newline": LINES.rstrip(),
    "an array": json.dumps(ROWS),
    "an indented array": json.dumps(ROWS, indent=2),
    "an array with an object on each line": "[\n" + ",\n".join(map(json.dumps, ROWS)) + "\n]",
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_json_reads_as_the_clean_file_does(read, content):
    assert read(data.read_json, content) == ROWS


def test_json_keeps_every_value(read, caplog):
    assert read(data.read_json, '[{"a": 1}, {"b": 2}]') == [
        {"a": 1, "b": None},
        {"a": None, "b": 2},
    ]
    assert read(data.read_json, '{"a": 18446744073709551615}') == [{"a": 2**64 - 1}]
    assert read(data.read_json, '{"a": 1}\n{"a": "x"}') == [{"a": 1}, {"a": "x"}]
    assert "a.data: No one type holds the values of the column 'a'" in caplog.text
    assert read(data.read_json, "") == read(data.read_json, "[]") == []


def test_json_dates_stay_text_with_lines_or_a_schema(read):
    text = '{"n": 1, "day": "2024-01-02"}'
    typed = pa.json.ParseOptions(pa.schema({"day": pa.string()}))

    assert read(data.read_json, text) == [{"n": 1, "day": datetime(2024, 1, 2)}]
    assert read(data.read_json, text, lines=True) == [{"n": 1, "day": "2024-01-02"}]
    assert read(data.read_json, text, parse_options=typed) == [{"n": 1, "day": "2024-01-02"}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LINES + '{"name": \n', "line 3 is not JSON.*max_bad_rows"),
        ("# A comment\n" + LINES, "line 1 is not JSON"),
        ('[{"a": 1},\n{"a": }]', "line 2 column 7"),
        (LINES.replace("\u2028", "").encode("cp1252"), "save it as UTF-8"),
    ],
)
def test_bad_json_is_named_with_its_line(read, content, message):
    with pytest.raises(ValueError, match=rf"a\.data cannot be read as JSON: .*{message}"):
        read(data.read_json, content)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_text_reads_as_the_clean_file_does(read, encoding, ending):
    content = ending.join(["Zoë", " ", "", " b"]).encode(encoding)

    assert read(data.read_text, content) == [{"text": "Zoë"}, {"text": " b"}]
    assert len(read(data.read_text, gzip.compress(content), "a.gz", drop_empty_lines=False)) == 4


def test_text_in_another_encoding_asks_for_it(read):
    with pytest.raises(ValueError, match=r"a\.data cannot be read as text.*encoding='cp1252'"):
        read(data.read_text, "Zoë".encode("cp1252"))

    assert read(data.read_text, "Zoë".encode("cp1252"), encoding="cp1252") == [{"text": "Zoë"}]


@pytest.mark.parametrize("size", [7, 8, 9, 50])
def test_the_ranges_of_a_large_file_have_each_line_once(tmp_path, monkeypatch, size):
    monkeypatch.setattr(lines, "CHUNK_SIZE", size)
    monkeypatch.setattr(scan, "BLOCK_SIZE", size)
    rows = [{"é": "ü" * (n % 9)} for n in range(20)]
    texts = [json.dumps(row, ensure_ascii=False) for row in rows]
    (tmp_path / "a.json").write_text("\ufeff" + "\n".join(texts))

    assert read_here(data.read_json(tmp_path)) == rows
    assert read_here(data.read_text(tmp_path)) == [{"text": text} for text in texts]
    assert len(work_of(data.read_json(tmp_path))) > 5
