"""Which files a reader takes, and the columns that their paths stand for."""

import pytest

from localray import data
from localray.data.datasource import Partitioning, PathPartitionFilter
from tests.data.here import read_here

NAMES = [
    *("a.csv", "b.csv", "c.txt", "_SUCCESS", ".hidden.csv", "[ab].csv", "100% *.csv"),
    *("in/d.csv", "in/deep/e.csv", "in/_tmp/f.csv", "sales [2024]/g.csv"),
]


@pytest.fixture
def root(tmp_path):
    for name in NAMES:
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text("x\n1\n")
    return tmp_path


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("?.csv", ["a.csv", "b.csv"]),
        ("*.txt", ["c.txt"]),
        ("[bc].*", ["b.csv", "c.txt"]),
        ("*/?.csv", ["in/d.csv", "sales [2024]/g.csv"]),
        ("in/**/*.csv", ["in/d.csv", "in/deep/e.csv"]),
        ("in/**", ["in/d.csv", "in/deep/e.csv"]),
        ("i*", ["in/d.csv", "in/deep/e.csv"]),
        (".*.csv", [".hidden.csv"]),
        # What exists is never a pattern.
        ("[ab].csv", ["[ab].csv"]),
        ("100% *.csv", ["100% *.csv"]),
        ("sales [2024]", ["sales [2024]/g.csv"]),
        ("sales [2024]/*.csv", ["sales [2024]/g.csv"]),
    ],
)
def test_patterns(root, pattern, names):
    assert data.read_csv(f"{root}/{pattern}").input_files() == [f"{root}/{n}" for n in names]


def test_a_pattern_without_a_match_is_missing(root):
    with pytest.raises(FileNotFoundError, match="nothing matches it as a pattern"):
        data.read_csv(root / "*.tsv")

    both = data.read_csv([root / "*.tsv", root / "a.csv"], ignore_missing_paths=True)
    assert both.input_files() == [f"{root}/a.csv"]


def test_extensions_choose_within_a_directory_but_not_among_named_files(root):
    assert data.read_text(root, file_extensions=["TXT"]).input_files() == [f"{root}/c.txt"]
    assert data.read_json(root / "c.txt").input_files() == [f"{root}/c.txt"]
    with pytest.raises(ValueError, match=r"No input files.*None takes any name"):
        data.read_parquet(root)


def test_partitions_are_typed_filtered_and_read_from_plain_directories(tmp_path):
    for directory in ("year=2023/ok=true", "year=2024/ok=false"):
        (tmp_path / directory).mkdir(parents=True)
        (tmp_path / directory / "a.csv").write_text("x\n1\n")
    typed = Partitioning("hive", field_types={"year": int, "ok": bool})
    late = PathPartitionFilter.of(lambda values: values["year"] == "2024")
    plain = Partitioning("dir", base_dir=tmp_path, field_names=["first", "second"])

    assert read_here(data.read_csv(tmp_path, partitioning=typed, partition_filter=late)) == [
        {"x": 1, "year": 2024, "ok": False}
    ]
    assert read_here(data.read_csv(tmp_path, partitioning=plain))[0]["second"] == "ok=true"
    with pytest.raises(ValueError, match=r"'ok' is int, but in .* it is 'true'"):
        read_here(
            data.read_csv(tmp_path, partitioning=Partitioning("hive", None, None, {"ok": int}))
        )


def test_files_are_shuffled_anew_for_each_pass_and_repeatably(tmp_path):
    for n in range(20):
        (tmp_path / f"{n:02}").write_text(str(n))

    def passes(**options):
        dataset = data.read_text(tmp_path, shuffle=data.FileShuffleConfig(seed=1, **options))
        return [[int(row["text"]) for row in read_here(dataset)] for _ in range(2)]

    first, second = passes()
    assert sorted(first) == sorted(second) == list(range(20))
    assert len({*map(tuple, [first, second, sorted(first)])}) == 3
    assert passes() == [first, second]
    assert len(set(map(tuple, passes(reseed_after_execution=False)))) == 1
