import dataclasses

import pyarrow.fs
import pytest

from localray import tune
from tests.s3 import REGION, s3  # noqa: F401

pyarrow.enable_signal_handlers(False)  # Their pipe stays open, and would count as a leak.

_TUNE_FIELDS = {field.name for field in dataclasses.fields(tune.TuneConfig)}


@pytest.fixture(scope="session")
def s3_library():
    """pyarrow's S3 library keeps descriptors for good, so it starts before any check for leaks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.setenv(name, "dummy")
        pyarrow.fs.S3FileSystem(region=REGION, endpoint_override="127.0.0.1:1")  # It asks nothing.


@pytest.fixture
def server(s3_library, s3):  # noqa: F811
    """An S3 server for this process and its trials. Ask for it before `fit`."""
    from localray.filesystems import uris  # Ray has no such module, and some tests run on Ray.

    yield s3
    uris._open_root.cache_clear()


@pytest.fixture
def fit(runtime, tmp_path):
    """Runs a quiet experiment in `tmp_path/"exp"`. Takes the fields of both configs."""

    def fit(trainable, param_space=None, **options):
        tuning = {name: options.pop(name) for name in _TUNE_FIELDS & options.keys()}
        run = {"name": "exp", "storage_path": tmp_path, "verbose": 0, **options}
        return tune.Tuner(
            trainable,
            param_space=param_space,
            tune_config=tune.TuneConfig(**tuning),
            run_config=tune.RunConfig(**run),
        ).fit()

    return fit
