"""Shipping code with `working_dir` and `py_modules`, and `JobConfig`."""

import base64
import http.server
import importlib
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import localray as ray
from localray.client import current
from localray.cluster.admin import Admin
from localray.exceptions import RuntimeEnvSetupError
from localray.job_config import JobConfig
from localray.node.cache import UNUSED_KEPT
from localray.protocol.messages import ReadPackage, SetDelay
from tests.cluster.support import Resident, get, on, start
from tests.environments import call, values, write, write_wheel, write_zip
from tests.support import wait_for_exit, wait_until


def working_dir_uri():
    return ray.get_runtime_context().runtime_env.working_dir()


def is_kept(uri):
    return current.client.control.ask(ReadPackage(uri, 0)) is not None


@pytest.fixture
def project(tmp_path):
    return write(tmp_path / "project", {"shipped.py": "VALUE = 1", "table.csv": "a,b"})


def test_each_node_gets_one_copy_of_the_working_dir_through_control(cluster, project):
    (project / "weights").write_bytes(weights := os.urandom(2_500_000))  # Several chunks.
    nodes = [cluster.add_node(num_cpus=2) for _ in range(2)]
    ray.init(cluster.address, runtime_env={"working_dir": project, "excludes": ["*.csv"]})
    shutil.rmtree(project)

    def look():
        assert values("shipped") == [1]
        assert Path("weights").read_bytes() == weights
        assert not Path("table.csv").exists()
        Path(f"visit-{os.getpid()}").touch()
        return os.getcwd()

    actors = [Resident.options(**on(node)).remote() for node in nodes for _ in range(2)]
    copies = set(get([actor.run.remote(look) for actor in actors]))

    assert [len(list(Path(copy).glob("visit-*"))) for copy in copies] == [2, 2]


def test_py_modules_of_every_kind_reach_nested_tasks_and_subprocesses(tmp_path, monkeypatch):
    files = {"tree/__init__.py": "", "tree/venv/leaf.py": "VALUE = 1", "single.py": "VALUE = 2"}
    source = write(tmp_path / "source", {**files, "loaded/__init__.py": "VALUE = 3"})
    monkeypatch.syspath_prepend(source)
    modules = [
        f"{source}/tree/",
        source / "single.py",
        importlib.import_module("loaded"),
        write_zip(source / "any.zip", {"zipped/__init__.py": "VALUE = 4"}),
        write_wheel(source, "wheeled"),
    ]
    del sys.modules["loaded"]
    below = write_zip(
        source / "below.zip", {"single.py": "VALUE = 0", "hook.py": "def run(): pass"}
    )
    env = {"py_modules": modules, "working_dir": below, "worker_process_setup_hook": "hook.run"}
    ray.init("local", num_cpus=1, runtime_env=env)
    shutil.rmtree(source)
    names = "tree.venv.leaf", "single", "loaded", "zipped", "wheeled"

    def parent():
        subprocess.run([sys.executable, "-c", f"import {', '.join(names)}"], check=True)
        return get(call.options(runtime_env={"env_vars": {"A": "1"}}).remote(values, *names))

    assert get(call.remote(parent)) == [1, 2, 3, 4, "1.0"]


def test_a_shipped_module_replaces_one_that_a_warm_template_has(tmp_path):
    write(tmp_path, {"numpy/__init__.py": "VALUE = 'mine'"})
    ray.init("local", num_cpus=1, runtime_env={"py_modules": [tmp_path / "numpy"]})

    for _ in range(4):
        assert get(Resident.remote().run.remote(values, "numpy")) == ["mine"]


def test_a_package_is_sent_once_and_lasts_as_long_as_its_users(cluster, project):
    (node,) = start(cluster, {"num_cpus": 1})
    ray.shutdown()
    ray.init(cluster.address, namespace="lab", runtime_env={"working_dir": project})
    uri = working_dir_uri()
    get(Resident.options(name="heir", lifetime="detached", max_restarts=1).remote().where.remote())
    ray.shutdown()
    with Admin(cluster.address) as admin:
        admin.ask(SetDelay("WritePackage", 600))  # To send it again would be to hang.
    ray.init(cluster.address, runtime_env={"working_dir": project})
    assert working_dir_uri() == uri
    ray.shutdown()

    ray.init(cluster.address, namespace="lab")
    cluster.remove_node(node)
    cluster.add_node(num_cpus=1)
    heir = ray.get_actor("heir")
    assert get(heir.run.options(max_task_retries=-1).remote(values, "shipped")) == [1]
    ray.kill(heir)
    wait_until(lambda: not is_kept(uri), "the package is freed")
    ray.shutdown()

    with pytest.raises(ValueError, match="has no package://"):
        ray.init(cluster.address, runtime_env={"working_dir": uri})
    assert not ray.is_initialized()


def test_a_node_keeps_what_is_in_use_and_a_few_packages_more(runtime, tmp_path):
    def resident(number):
        uri = write_zip(tmp_path / f"{number}.zip", {"a": ""}).as_uri()
        actor = Resident.options(runtime_env={"working_dir": uri}).remote()
        return actor, *get(actor.run.remote(lambda: (os.getcwd(), os.getpid())))

    _oldest, in_use, _ = resident("first")
    directories = []
    for number in range(UNUSED_KEPT + 2):
        actor, directory, pid = resident(number)
        directories.append(directory)
        ray.kill(actor)
        wait_for_exit(pid)

    assert os.listdir(in_use) == ["a"]
    assert list(map(os.path.exists, directories)) == [False] + [True] * (UNUSED_KEPT + 1)


@pytest.fixture
def server(tmp_path):
    """Serves `tmp_path` on loopback to user:secret."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *args):
            super().__init__(*args, directory=tmp_path)

        def do_GET(self):
            if (
                self.headers["Authorization"]
                == f"Basic {base64.b64encode(b'user:secret').decode()}"
            ):
                super().do_GET()
            else:
                self.send_error(401)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://user:secret@127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_task_takes_uris_but_no_local_path(server, project, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    ray.init("local", num_cpus=2, runtime_env={"working_dir": project})
    other = write_zip(tmp_path / "other.zip", {"repository-main/shipped.py": "VALUE = 2"})

    def run(**env):
        return call.options(runtime_env=env).remote(values, "shipped")

    missing = run(working_dir=f"{server}/missing.zip")
    for uri in other.as_uri(), f"{server}/other.zip?signature=1", f"local://{other}":
        assert get(run(working_dir=uri)) == [2]
    assert get(run(working_dir=other.as_uri(), py_modules=[working_dir_uri()])) == [1]
    with pytest.raises(ValueError, match="only at the job level"):
        run(working_dir=str(project))
    with pytest.raises(RuntimeEnvSetupError, match=r"missing\.zip.*404") as failure:
        get(missing)
    assert "secret" not in str(failure.value)


def test_init_names_what_cannot_be_shipped(project):
    def refusal(**env):
        with pytest.raises(ValueError, match="Cannot ship") as failure:
            ray.init("local", runtime_env=env)
        return str(failure.value)

    assert "does not exist" in refusal(working_dir=project / "missing")
    assert "a directory or a .zip" in refusal(working_dir=project / "shipped.py")
    assert ".py or .whl" in refusal(py_modules=[project / "table.csv"])
    assert "not a zip" in refusal(working_dir=write(project, {"text.zip": "text"}) / "text.zip")
    assert "leads outside" in refusal(working_dir=write_zip(project / "up.zip", {"../a": ""}))
    os.truncate(project / "table.csv", 600 * 2**20)
    assert "512 MiB. The largest files are table.csv (600 MiB)" in refusal(working_dir=project)
    assert not ray.is_initialized()


def test_a_job_config_sets_the_namespace_environment_and_lifetime(cluster, project):
    cluster.add_node(num_cpus=2)
    settings = {"ray_namespace": "lab", "runtime_env": {"working_dir": str(project)}}
    config = JobConfig.from_json(settings)
    config.set_default_actor_lifetime("detached")
    ray.init(cluster.address, job_config=config)
    lasting = Resident.options(name="lasting").remote()
    passing = Resident.options(name="passing", lifetime="non_detached").remote()
    _, pid = get([actor.run.remote(lambda: os.getpid()) for actor in (lasting, passing)])
    ray.shutdown()
    wait_for_exit(pid)

    ray.init(cluster.address, job_config=config, namespace="mine", runtime_env={})

    assert get(ray.get_actor("lasting", "lab").run.remote(values, "shipped")) == [1]
    assert (ray.get_runtime_context().namespace, working_dir_uri()) == ("mine", "")


@pytest.mark.parametrize(
    ("attempt", "error", "words"),
    [
        (lambda: ray.init(job_config={"ray_namespace": "a"}), TypeError, "JobConfig"),
        (lambda: JobConfig(default_actor_lifetime="long"), ValueError, "detached"),
        (lambda: JobConfig(metadata={"a": 1}), TypeError, "metadata"),
        (lambda: JobConfig(runtime_env={"workdir": "."}), ValueError, "working_dir"),
        (lambda: JobConfig(jvm_options=["-Xmx1g"]), ValueError, "does not support"),
    ],
)
def test_a_malformed_job_config_is_refused(attempt, error, words):
    with pytest.raises(error, match=words):
        attempt()
