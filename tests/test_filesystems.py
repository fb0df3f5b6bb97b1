"""A URI leads to the same file system in every library."""

import sys
from pathlib import Path

import fsspec
import pyarrow.fs
import pytest
from fsspec.implementations.local import LocalFileSystem

from localray import data, tune
from localray.filesystems import uris

pyarrow.enable_signal_handlers(False)  # Their pipe stays open, and would count as a leak.

REGISTRY = sys.modules["fsspec.registry"]._registry


class Bucket(LocalFileSystem):
    """It stands in for s3fs, with the directories at the root of the disk as its buckets."""

    protocol = "s3"

    @classmethod
    def _strip_protocol(cls, path):
        return "/" + path.rpartition("://")[2].strip("/")


@pytest.fixture(autouse=True)
def no_cloud(monkeypatch, tmp_path):
    """For a URI without options, pyarrow may ask AWS for the bucket's region."""
    monkeypatch.setattr(uris, "_open_root", lambda *_: (pyarrow.fs.LocalFileSystem(), "/absent/"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))


@pytest.mark.parametrize("reason", [None, "no pyarrow", "settings", "own class", "aws config"])
def test_s3_stays_with_fsspec_where_a_program_relies_on_that(monkeypatch, tmp_path, reason):
    monkeypatch.setattr(Bucket, "__module__", "mine" if reason == "own class" else "s3fs.core")
    monkeypatch.setitem(REGISTRY, "s3", Bucket)
    if reason == "aws config":
        (tmp_path / "config").write_text("[default]\nendpoint_url = http://127.0.0.1:9000\n")
    if reason == "no pyarrow":
        monkeypatch.setitem(sys.modules, "pyarrow.fs", None)
    if reason == "settings":
        monkeypatch.setitem(fsspec.config.conf, "s3", {"anon": True})

    system, _ = uris.resolve("s3://bucket/runs", extra="tune")

    assert isinstance(system, Bucket if reason else pyarrow.fs.FileSystem)


@pytest.mark.parametrize(
    ("uri", "is_fsspec"),
    [
        ("s3://bucket/runs", True),
        ("s3://bucket/runs?region=here", False),
        ("s3://key:secret@bucket/runs", False),
        ("abfs://container/runs", True),
        ("abfs://account.blob.core.windows.net/container/runs", False),
    ],
)
def test_what_only_pyarrow_understands_goes_to_pyarrow(monkeypatch, uri, is_fsspec):
    monkeypatch.setattr(Bucket, "__module__", "s3fs.core")
    monkeypatch.setitem(REGISTRY, uri.partition(":")[0], Bucket)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"anon": True})

    assert uris.is_fsspec(uris.resolve(uri, extra="data")[0]) is is_fsspec


def test_without_s3fs_only_an_endpoint_in_fsspecs_settings_is_an_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(REGISTRY, "s3", raising=False)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"anon": True})
    assert not uris.is_fsspec(uris.resolve("s3://bucket/runs", extra="data")[0])

    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": "http://127.0.0.1:9000"})
    with pytest.raises(ImportError, match="s3fs"):
        uris.resolve("s3://bucket/runs", extra="data")


def test_data_and_tune_both_follow_what_fsspec_was_told(runtime, monkeypatch, tmp_path):
    monkeypatch.setitem(REGISTRY, "s3", Bucket)
    bucket = f"s3:/{tmp_path}"

    data.range(3, override_num_blocks=1).write_csv(f"{bucket}/my rows")

    (file,) = (tmp_path / "my rows").iterdir()
    assert data.read_csv(f"{bucket}/my%20rows").take_all() == [{"id": n} for n in range(3)]
    with tune.Checkpoint(f"{bucket}/my rows").as_directory() as directory:
        assert Path(directory, file.name).read_bytes() == file.read_bytes()
