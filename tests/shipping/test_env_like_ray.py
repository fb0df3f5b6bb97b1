"""`RuntimeEnv` as an object, and code in tar files and on the node. These pass on Ray too."""

import os
import pickle
import tarfile
from dataclasses import dataclass

import pytest

import localray as ray
from localray.exceptions import RuntimeEnvSetupError
from localray.runtime_env import RuntimeEnv, RuntimeEnvConfig
from tests.cluster.support import get
from tests.environments import call, version, write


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
        "config": {**RuntimeEnvConfig.default_config(), "eager_install": False},
        "pip": {"packages": ["leaf", "trunk"], "pip_check": False},
    }
    with pytest.raises(TypeError, match="env_vars"):
        env["env_vars"] = {"A": 1}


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
    with pytest.raises(RuntimeEnvSetupError, match="on every node"):
        get(call.options(runtime_env={"py_modules": [f"local://{top}/no"]}).remote(abs, -1))
    with pytest.raises(ValueError, match="absolute"):
        RuntimeEnv(working_dir="local://top")


def test_a_job_ships_a_tar_file_as_it_is(tmp_path):
    top = write(tmp_path / "top", {"shipped.py": "VALUE = 4"})

    archive = str(tar_of(top, tmp_path / "a.tar.gz"))
    ray.init("local", num_cpus=1, runtime_env={"working_dir": archive})

    assert get(call.remote(version, "top.shipped")) == 4
