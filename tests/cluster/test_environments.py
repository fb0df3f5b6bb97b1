"""Plugins, set-up hooks, workers that do not start, and the key-value store."""

import json
import os
import time

import pytest

import localray as ray
from localray.exceptions import RuntimeEnvSetupError
from localray.experimental import internal_kv as kv
from localray.runtime_env import RuntimeEnv, RuntimeEnvConfig
from tests.cluster.support import Resident, get, on, start
from tests.support import PATIENCE, wait_for_exit

PLUGINS = """
import os, time
from localray.runtime_env import RuntimeEnvPlugin

class Greeter(RuntimeEnvPlugin):
    name = "greet"

    @staticmethod
    def validate(env):
        if env["greet"] == "rude":
            raise ValueError("be polite")

    def get_uris(self, env):
        return ["greeting://" + env["greet"]]

    async def create(self, uri, env, context, logger):
        with open(os.path.join(os.path.dirname(__file__), "created"), "a") as log:
            print(os.getpid(), file=log)
        time.sleep(600 * (env["greet"] == "never"))

    def modify_context(self, uris, env, context, logger):
        context.env_vars["GREETING"] = context.env_vars.get("GREETING", "") + env["greet"]

class Prefix(RuntimeEnvPlugin):
    name = "prefix"

    def modify_context(self, uris, env, context, logger):
        context.env_vars["GREETING"] = context.env_vars.get("GREETING", "") + "first "
        context.command_prefix += ["cd", env["prefix"], "&&"]
"""


@pytest.fixture
def creations(tmp_path, monkeypatch):
    """Installs the plugins, and gives the pids that have run `create`."""
    (tmp_path / "plugins_under_test.py").write_text(PLUGINS)
    (tmp_path / "created").touch()
    classes = [
        {"class": "plugins_under_test.Greeter"},
        {"class": "plugins_under_test.Prefix", "priority": 1},
    ]
    monkeypatch.setenv("RAY_RUNTIME_ENV_PLUGINS", json.dumps(classes))
    monkeypatch.syspath_prepend(tmp_path)
    return lambda: list(map(int, (tmp_path / "created").read_text().split()))


@ray.remote
def greeting():
    return os.environ.get("GREETING")


def greet_by_hook():
    os.environ["GREETING"] = os.environ.get("GREETING", "") + "hooked"


def test_a_plugin_creates_each_uri_once_on_each_node(creations, cluster):
    for count, node in enumerate(start(cluster, {}, {}), start=1):
        for variables in ({}, {"GREETING": "oh, "}):
            env = {"greet": "hello", "env_vars": variables}
            task = greeting.options(runtime_env=env, **on(node))
            assert get(task.remote()) == variables.get("GREETING", "") + "hello"
        assert len(creations()) == count
    assert get(greeting.remote()) is None


def test_plugins_run_by_priority_and_can_wrap_the_command(creations, runtime, tmp_path):
    actor = Resident.options(runtime_env=RuntimeEnv(greet="hi", prefix=str(tmp_path))).remote()
    found = get(actor.run.remote(lambda: (os.environ["GREETING"], os.getcwd())))
    assert found == ("first hi", str(tmp_path))


@pytest.mark.parametrize(
    ("env", "words"), [({"greet": "rude"}, "be polite"), ({"unheard_of": 1}, "unheard_of")]
)
def test_an_environment_that_cannot_be_built_fails_its_calls(creations, runtime, env, words):
    task = greeting.options(runtime_env=env).remote()
    actor = Resident.options(runtime_env=env).remote()
    for ref in (task, actor.where.remote()):
        with pytest.raises(RuntimeEnvSetupError, match=words):
            get(ref)
    assert get(greeting.remote()) is None


def test_a_plugin_that_overruns_its_timeout_is_ended(creations, runtime):
    env = RuntimeEnv(greet="never", config=RuntimeEnvConfig(setup_timeout_seconds=1))
    with pytest.raises(RuntimeEnvSetupError, match="1 second"):
        get(greeting.options(runtime_env=env).remote())
    for pid in creations():
        wait_for_exit(pid)


@pytest.mark.parametrize("hook", [greet_by_hook, f"{__name__}.greet_by_hook"])
def test_a_hook_runs_once_in_every_worker(hook):
    ray.init("local", num_cpus=2, runtime_env={"worker_process_setup_hook": hook})
    nested = Resident.remote().run.remote(lambda: ray.get(greeting.remote()))
    assert get([nested, *(greeting.remote() for _ in range(5))]) == ["hooked"] * 6
    assert "GREETING" not in os.environ


def test_a_hook_that_raises_fails_the_task_with_its_error():
    ray.init("local", num_cpus=1, runtime_env={"worker_process_setup_hook": lambda: 1 / 0})
    with pytest.raises(RuntimeEnvSetupError, match="ZeroDivisionError"):
        get(greeting.remote())


def test_a_worker_that_hangs_as_it_starts_is_replaced(gate, capfd):
    def hang_once():
        if gate.arrive() == 1:
            time.sleep(PATIENCE * 3)

    env, settings = {"worker_process_setup_hook": hang_once}, {"worker_register_timeout_seconds": 3}
    ray.init("local", num_cpus=1, runtime_env=env, _system_config=settings)
    assert get(ray.remote(lambda: os.getpid()).remote()) in gate.arrivals()[1:]
    wait_for_exit(gate.arrivals()[0])
    ray.shutdown()
    assert "hanging during start" in capfd.readouterr().err


def test_a_runtime_env_is_a_dict_that_survives_serialization(runtime):
    env = RuntimeEnv(env_vars={"A": "1"}, config=RuntimeEnvConfig(setup_timeout_seconds=5))
    assert RuntimeEnv.deserialize(env.serialize()) == env == env.to_dict()
    seen = ray.remote(lambda: ray.get_runtime_context().runtime_env).options(runtime_env=env)
    assert get(seen.remote()).env_vars() == {"A": "1"}


@pytest.mark.parametrize(
    ("attempt", "error", "words"),
    [
        (lambda: RuntimeEnv(env_vars={"A": 1}), TypeError, "env_vars"),
        (lambda: RuntimeEnv(conda="base"), ValueError, "does not support"),
        (lambda: RuntimeEnv(working_dir=3), TypeError, "path or a URI"),
        (lambda: RuntimeEnv(working_dir=""), ValueError, "empty"),
        (lambda: RuntimeEnv(working_dir="s3://bucket/code"), ValueError, r"\.zip"),
        (lambda: RuntimeEnv(py_modules="module"), TypeError, "list"),
        (lambda: RuntimeEnv(py_modules=[json.decoder]), ValueError, "Give json"),
        (lambda: RuntimeEnv(py_modules=[time]), ValueError, "Give a path"),
        (lambda: RuntimeEnv(excludes="*.csv"), TypeError, "List"),
        (lambda: RuntimeEnv(pip="numpy"), ValueError, "list of requirements"),
        (lambda: RuntimeEnv(pip=[1]), TypeError, "str"),
        (lambda: RuntimeEnv(pip={"package": ["a"]}), ValueError, "Did you mean 'packages'"),
        (lambda: RuntimeEnv(uv={"uv_check": True}), ValueError, "must have"),
        (lambda: RuntimeEnv(uv={"packages": ["a"], "uv_check": 1}), TypeError, "bool"),
        (lambda: RuntimeEnv(pip=["a"], uv=["b"]), ValueError, "both"),
        (lambda: RuntimeEnv(py_executable=["python"]), TypeError, "str"),
        (lambda: RuntimeEnv(env_var={}), ValueError, "env_vars"),
        (lambda: RuntimeEnv(worker_process_setup_hook=3), TypeError, "function"),
        (lambda: RuntimeEnv(config={"timeout": 1}), ValueError, "no field"),
        (lambda: RuntimeEnvConfig(setup_timeout_seconds=0), ValueError, "positive"),
        (lambda: RuntimeEnvConfig(setup_timeout_seconds="1"), TypeError, "int"),
    ],
)
def test_a_malformed_environment_is_refused(attempt, error, words):
    with pytest.raises(error, match=words):
        attempt()


def test_the_key_value_store_puts_lists_and_deletes(runtime):
    assert kv._internal_kv_put("a/1", "one") is False
    assert kv._internal_kv_put(b"a/1", b"other", overwrite=False) is True
    kv._internal_kv_put("a/2", b"")
    kv._internal_kv_put("a/1", "apart", namespace="jobs")
    assert kv._internal_kv_get("a/1") == b"one"
    assert kv._internal_kv_exists("a/2")
    assert sorted(kv._internal_kv_list("a/")) == [b"a/1", b"a/2"]
    assert kv._internal_kv_del("a/") == 0
    assert kv._internal_kv_del("a/", del_by_prefix=True) == 2
    assert kv._internal_kv_get("a/1") is None
    assert kv._internal_kv_list("", namespace="jobs") == [b"a/1"]
    with pytest.raises(TypeError, match="value"):
        kv._internal_kv_put("a", 1)


def test_the_key_value_store_outlives_jobs_and_nodes(cluster):
    (node,) = start(cluster, {})
    get(ray.remote(lambda: kv._internal_kv_put("key", "value")).remote())
    node.kill()
    ray.shutdown()
    cluster.connect()
    assert kv._internal_kv_get("key") == b"value"
