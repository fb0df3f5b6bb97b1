"""A requirements file reaches the installer as it is, with the files that it includes."""

import pickle
import shutil
from pathlib import Path

import pytest

import localray as ray
from localray.runtime_env import RuntimeEnv
from localray.shipping import requirements
from tests.cluster.support import get
from tests.cluster.test_installers import offline, wheels  # noqa: F401
from tests.environments import call, values, write, write_wheel


def copied(path, tmp_path, lines=None):
    """What a node that lacks the originals gives to its installer."""
    snapshot = requirements.take_snapshot(path)
    shutil.rmtree(tmp_path / "project")
    lines = lines or requirements.lines_of(snapshot)
    return Path(requirements.locate(snapshot, lines, tmp_path / "copies"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
def test_a_file_is_copied_byte_for_byte(tmp_path, encoding):
    lines = ["# -*- coding: latin-1 -*-" * (encoding == "latin-1"), "leaf  # Café", "-r base.txt"]
    write(tmp_path / "project", {"base.txt": "trunk"})
    (path := tmp_path / "project/main.txt").write_bytes(data := "\r\n".join(lines).encode(encoding))

    assert RuntimeEnv(pip=path).pip_config() == {"packages": lines, "pip_check": False}
    copy = copied(path, tmp_path)
    assert (copy.read_bytes(), copy.with_name("base.txt").read_text()) == (data, "trunk")


def test_only_the_included_files_are_copied(tmp_path):
    main = """
        --requirement=../base.txt  # -r commented.txt
        -c \\
            "my pins.txt"
        -r https://example.invalid/remote.txt
        -r ${SOMEWHERE}/later.txt
        --an-option-of-tomorrow
    """
    wanted = {"deps/main.txt": main, "base.txt": "-rdeps/main.txt", "deps/my pins.txt": ""}
    write(tmp_path / "project", wanted | {"deps/commented.txt": "", "deps/secret.env": ""})

    root = copied(tmp_path / "project/deps/main.txt", tmp_path).parent.parent

    found = {str(p.relative_to(root)): p.read_text() for p in root.rglob("*") if p.is_file()}
    assert found == wanted


def test_lines_that_a_program_adds_count(tmp_path):
    write(tmp_path / "project", {"main.txt": "-r base.txt", "base.txt": "leaf"})

    copy = copied(tmp_path / "project/main.txt", tmp_path, ["-r base.txt", "trunk"])

    assert copy.read_text() == "-r base.txt\ntrunk\n"
    assert copy.with_name("base.txt").read_text() == "leaf"


def test_the_files_survive_each_way_of_passing_an_environment_on(tmp_path):
    write(tmp_path, {"main.txt": "-r base.txt", "base.txt": "leaf"})
    env = RuntimeEnv(uv=tmp_path / "main.txt")

    for other in (
        RuntimeEnv.deserialize(env.serialize()),
        RuntimeEnv(**env.to_dict()),
        pickle.loads(pickle.dumps(env)),
    ):
        assert (other, other.serialize()) == (env, env.serialize())
    write(tmp_path, {"base.txt": "trunk"})
    assert RuntimeEnv(uv=tmp_path / "main.txt").serialize() != env.serialize()


@pytest.mark.parametrize("data", [b"caf\xe9", b"# coding: unheard-of\n"])
def test_a_file_that_pip_could_not_decode_is_named(tmp_path, data):
    write(tmp_path, {"main.txt": "-r base.txt"})
    (tmp_path / "base.txt").write_bytes(data)

    with pytest.raises(ValueError, match=r"base\.txt.*Save it as UTF-8"):
        RuntimeEnv(pip=tmp_path / "main.txt")


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_paths_in_a_file_mean_what_they_do_to_the_installer(tmp_path, monkeypatch, installer):
    monkeypatch.chdir(tmp_path)
    write_wheel(tmp_path / "deps/wheels", "leaf", "3.0")
    direct = write_wheel(tmp_path / "built", "trunk").relative_to(tmp_path)
    write(tmp_path, {"deps/base.txt": "--no-index\n--find-links wheels\nleaf"})
    Path("deps/main.txt").write_text(f"-r base.txt\r\n./{direct}\r\n", "utf-16")

    ray.init("local", num_cpus=1, runtime_env={installer: "deps/main.txt"})

    assert get(call.remote(values, "leaf", "trunk")) == ["3.0", "1.0"]


def test_a_node_that_lacks_the_files_installs_from_copies(runtime, tmp_path, wheels):  # noqa: F811
    files = {"a/main.txt": "-r ../b/base.txt\n-c pins.txt", "a/pins.txt": "leaf<2"}
    project = write(tmp_path / "project", files | {"b/base.txt": "--no-index\n-f ${WHEELS}\nleaf"})
    env = RuntimeEnv(uv=project / "a/main.txt", env_vars={"WHEELS": str(wheels)})
    shutil.rmtree(project)
    write_wheel(tmp_path / "others", "leaf", "1.5")
    elsewhere = {**env, "env_vars": {"WHEELS": str(tmp_path / "others")}}

    refs = [call.options(runtime_env=it).remote(values, "leaf") for it in (env, elsewhere)]

    assert get(refs) == [["1.0"], ["1.5"]]
