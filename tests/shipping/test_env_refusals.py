"""What runtime environments refuse or ignore, and how a tar file is checked."""

import io
import os

import pytest

from localray.runtime_env import RuntimeEnv
from localray.shipping import archives
from tests.cluster.support import get
from tests.environments import call, write
from tests.shipping.test_archives import unpacked
from tests.shipping.test_env_like_ray import tar_of


@pytest.mark.parametrize("field", ["nsight", "rocprof_sys", "java_jars", "image_uri"])
def test_a_field_that_cannot_work_is_refused_with_a_remedy(field):
    with pytest.raises(ValueError, match=f"does not support.*{field}.*LOCALRAY_ENGINE"):
        RuntimeEnv(**{field: "default"})


def test_fields_without_an_effect_are_taken_and_a_check_may_wait(runtime):
    env = {"preload_modules": ["json"], "_ray_commit": "abc", "conda": None}
    unchecked = RuntimeEnv(env_vars={"A": 1}, _validate=False)

    assert get(call.options(runtime_env=env).remote(abs, -1)) == 1
    with pytest.raises(TypeError, match="env_vars"):
        call.options(runtime_env=unchecked).remote(abs, -1)


def test_a_tar_file_keeps_its_links_and_its_executables(tmp_path):
    top = write(tmp_path / "top", {"run": "text"})
    (top / "run").chmod(0o700)
    (top / "soft").symlink_to("run")
    os.link(top / "run", top / "same")

    data = archives.read(tar_of(top, tmp_path / "a.tgz"))

    assert unpacked(data, root := tmp_path / "root", drops_top=True) == ["run", "same", "soft"]
    assert ((root / "same").read_text(), os.readlink(root / "soft")) == ("text", "run")
    assert os.access(root / "run", os.X_OK)


def test_a_tar_file_is_refused_for_what_a_zip_file_would_be(tmp_path, monkeypatch):
    top = write(tmp_path / "top", {"data": os.urandom(2000).hex()})
    whole = tar_of(top, tmp_path / "whole.tgz").read_bytes()
    (top / "out").symlink_to("../../elsewhere")

    def unpack(data):
        archives.unpack(io.BytesIO(data), tmp_path / "root", is_wheel=False, drops_top=False)

    with pytest.raises(ValueError, match="leads outside"):
        unpack(tar_of(top, tmp_path / "linked.tgz").read_bytes())
    with pytest.raises(ValueError, match="cut short"):
        unpack(whole[:1000])
    monkeypatch.setattr(archives, "SIZE_LIMIT", 3000)
    with pytest.raises(ValueError, match="top/data"):
        unpack(whole)
    assert not (tmp_path / "root").exists()


def test_a_field_that_was_given_empty_can_be_filled_in_place():
    env = RuntimeEnv(env_vars={})
    env["excludes"] = []

    env["env_vars"]["A"] = "1"
    env["excludes"].append("data")

    assert env == {"env_vars": {"A": "1"}, "excludes": ["data"]}
    with pytest.raises(KeyError):
        env["preload_modules"]
