"""`RuntimeEnv` as an object, and the forms of `working_dir` and `py_modules` besides a zip file."""

import io
import os
import pickle
import tarfile
from dataclasses import dataclass

import pytest

import localray as ray
from localray.exceptions import RuntimeEnvSetupError
from localray.runtime_env import RuntimeEnv, RuntimeEnvConfig
from localray.shipping import archives
from tests.cluster.support import get
from tests.environments import call, version, write
from tests.shipping.test_archives import unpacked


@dataclass
class Inner:
    size: int


@dataclass
class Settings:
    inner: Inner


def test_a_field_that_is_set_later_is_checked_and_spelled_out():
    env = RuntimeEnv(env_vars={}, excludes=[], config={"eager_install": False})
    env["pip"] = ["leaf", "trunk", "leaf"]

    assert env == {
        "config": RuntimeEnvConfig.default_config() | {"eager_install": False},
        "pip": {"packages": ["leaf", "trunk"], "pip_check": False},
    }
    with pytest.raises(TypeError, match="env_vars"):
        env["env_vars"] = {"A": 1}
    env.set("pip", [])
    assert not env.has_pip()


def test_a_plugins_field_may_be_a_dataclass(monkeypatch):
    monkeypatch.setenv("RAY_RUNTIME_ENV_PLUGINS", "[]")
    env = RuntimeEnv()
    env.set("mine", Settings(Inner(3)))
    monkeypatch.delenv("RAY_RUNTIME_ENV_PLUGINS")

    assert pickle.loads(pickle.dumps(env)).plugins() == [("mine", {"inner": {"size": 3}})]
    assert env.get("mine", data_class=Settings) == Settings(Inner(3))
    assert env.get("absent", 5, Settings) == 5


def test_to_dict_shares_nothing():
    env = RuntimeEnv(env_vars={"A": "1"}, config=RuntimeEnvConfig())

    env.to_dict()["env_vars"]["B"] = "2"

    assert env.env_vars() == {"A": "1"}
    assert type(env.to_dict()["config"]) is dict


def test_equal_requirements_have_one_uri():
    one, same, other = (RuntimeEnv(pip=pip) for pip in (["a"], {"packages": ["a"]}, ["b"]))

    assert one.pip_uri() == same.pip_uri() != other.pip_uri()
    assert one.uv_uri() is None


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


def tar_of(directory, path):
    with tarfile.open(path, "w:xz" if path.suffix == ".xz" else "w:gz") as tar:
        tar.add(directory, directory.name)
    return path


def test_code_may_be_in_a_tar_file_or_on_the_node_already(runtime, tmp_path):
    top = write(tmp_path / "top", {"shipped.py": "VALUE = 4"})
    uris = [f"file://{tar_of(top, tmp_path / name)}" for name in ("a.tar.gz", "a.tgz", "a.tar.xz")]
    in_place = call.options(runtime_env={"working_dir": f"local://{top}"})
    envs = [{"working_dir": uris[0]}, *({"py_modules": [uri]} for uri in uris[1:])]

    assert get([call.options(runtime_env=it).remote(version, "shipped") for it in envs]) == [4] * 3
    assert get(in_place.remote(lambda: (os.getcwd(), version("shipped")))) == (str(top), 4)
    with pytest.raises(RuntimeEnvSetupError, match="no such directory"):
        get(call.options(runtime_env={"py_modules": [f"local://{top}/no"]}).remote(abs, -1))
    with pytest.raises(ValueError, match="absolute"):
        RuntimeEnv(working_dir="local://top")


def test_a_job_ships_a_tar_file_as_it_is(tmp_path):
    top = write(tmp_path / "top", {"shipped.py": "VALUE = 4"})

    ray.init("local", num_cpus=1, runtime_env={"working_dir": tar_of(top, tmp_path / "a.tar.gz")})

    assert get(call.remote(version, "top.shipped")) == 4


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
