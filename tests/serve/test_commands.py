"""`localray serve`, on real clusters and ports."""

import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from urllib.error import HTTPError, URLError
from urllib.request import ProxyHandler, build_opener

import pytest
import yaml

from localray import serve
from localray.serve.config_file import loading
from localray.serve.config_file.fields import ConfigError
from tests import commands
from tests.cli.test_cli import LOCALRAY, localray
from tests.support import PATIENCE, wait_until

MAIN = """\
import os
from ray import serve
import words

@serve.deployment(ray_actor_options={"num_cpus": 0}, user_config="!")
class Greeter:
    def __init__(self, name):
        self.name = name
        print("Made with", words.greeting())

    def reconfigure(self, ending):
        self.ending = ending

    def __call__(self, request):
        return f"{words.greeting()}, {self.name}{self.ending} {os.getpid()}"

app = Greeter.bind(os.environ.get("WHO", "world"))

def builder(args):
    return Greeter.bind(args["who"])
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    Path("main.py").write_text(MAIN)
    greet_with("'Hello'")


def greet_with(expression):
    Path("words.py").write_text(f"def greeting(): return {expression}\n")


def get(url):
    """The greeting, and the pid of the replica that gave it."""
    with build_opener(ProxyHandler({})).open(url, timeout=PATIENCE) as reply:
        return tuple(reply.read().decode().rsplit(" ", 1))


def deploy(*applications, status=0, **top):
    config = {"http_options": {"port": 0}, "applications": list(applications), **top}
    Path("serve.yaml").write_text(yaml.safe_dump(config))
    return localray("serve", "deploy", "serve.yaml", status=status)


class Run:
    """A `serve run`, whose output goes to a file in the directory that it may be watching."""

    def __init__(self, process):
        self.process = process

    def wait_for(self, pattern, count=1):
        def look():
            output = Path("output").read_text()
            found = re.findall(pattern, output)
            assert len(found) >= count or self.process.poll() is None, output
            return found[count - 1 : count]

        return wait_until(look, f"the command has printed {pattern}")[0]

    def url(self, count=1):
        return self.wait_for(r"Serving .* at (\S+)\n", count)


@contextmanager
def running(*command):
    with (
        open("output", "w") as output,
        subprocess.Popen([*LOCALRAY, *command], stdout=output, stderr=output) as process,
    ):
        try:
            yield Run(process)
        finally:
            process.kill()


def test_run_serves_a_builder_under_the_alias_until_it_is_interrupted():
    arguments = "main:builder", "who=a=b", "--port=0", "--name=hi", "--route-prefix=/hi"
    with running("run", "serve", "run", *arguments) as run:
        url = run.url()
        assert re.fullmatch(r"http://127\.0\.0\.1:\d+/hi", url)
        assert get(url)[0] == "Hello, a=b!"
        assert yaml.safe_load(localray("serve", "status", "--name=hi"))["status"] == "RUNNING"

        run.process.send_signal(signal.SIGINT)

        assert run.process.wait(PATIENCE) == 0
    assert "Traceback" not in Path("output").read_text()
    with pytest.raises(URLError):
        get(url)


@pytest.mark.parametrize("options", [[], ["--working-dir=."]], ids=["in-place", "shipped"])
def test_reload_picks_up_new_code_and_survives_code_that_fails(options):
    with running("serve", "run", "main:app", "--port=0", "--reload", *options) as run:
        url = run.url()
        assert get(url)[0] == "Hello, world!"
        run.wait_for("Made with Hello")

        greet_with("'Howdy'")  # Of the same size, so that stale bytecode could pass for current.
        run.url(count=2)
        second = get(url)
        assert second[0] == "Howdy, world!"

        for count, (broken, cause) in enumerate([("'", "SyntaxError"), ("1/0", "ZeroDivision")], 1):
            greet_with(broken)
            run.wait_for("The reload has failed", count)
            run.wait_for(cause)
            assert get(url) == second

        greet_with("'Hi'")
        run.url(count=3)
        assert get(url)[0] == "Hi, world!"
        run.process.terminate()
        assert run.process.wait(PATIENCE) == 0


def test_a_file_from_build_is_deployed_changed_and_shut_down(runtime, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", runtime["address"])
    localray("serve", "build", "main:app", "-o", "built.yaml")
    built = yaml.safe_load(Path("built.yaml").read_text())
    (entry,) = built["applications"]
    assert built["http_options"]["host"] == "127.0.0.1"
    assert entry["deployments"] == [
        {"name": "Greeter", "ray_actor_options": {"num_cpus": 0}, "user_config": "!"}
    ]

    other = {"name": "other", "route_prefix": "/other", "import_path": "main.app"}
    deploy(entry, other | {"runtime_env": {"env_vars": {"WHO": "you"}}})
    url = serve.get_url()
    assert url.startswith("http://127.0.0.1:")
    greeting, pid = get(url)
    assert (greeting, get(f"{url}/other")[0]) == ("Hello, world!", "Hello, you!")

    serve.run(serve.deployment(lambda: 1).bind(), name="by-code", route_prefix=None)
    entry["deployments"][0]["user_config"] = "?"
    deploy(entry)
    assert get(url) == ("Hello, world?", pid)
    assert set(serve.status().applications) == {"app1", "by-code"}
    assert list(yaml.safe_load_all(localray("serve", "config"))) == [entry]

    greet_with("'Good day'")
    deploy(entry)
    serving = get(url)
    assert serving[0] == "Good day, world?"

    wrong = other | {"deployments": [{"name": "Greter"}]}
    refusal = deploy(entry | {"route_prefix": "/moved"}, wrong, status=1)
    assert re.search(r"serve.yaml, line \d+, applications\[1\]: .*mean 'Greeter'", refusal)
    assert "http_options.port cannot change" in deploy(status=1, http_options={"port": 1})
    assert get(url) == serving

    localray("serve", "shutdown", "--yes")
    assert not serve.status().applications
    with pytest.raises(URLError):
        get(url)


def test_run_on_a_shared_cluster_removes_only_its_own_applications(runtime):
    serve.start(http_options={"port": 0})
    serve.run(serve.deployment(lambda: 1).bind(), name="theirs", route_prefix=None)
    Path("serve.yaml").write_text("applications: [{import_path: 'main:app'}]")

    with running("serve", "run", "serve.yaml", "--address", runtime["address"]) as run:
        url = run.url()
        assert get(url)[0] == "Hello, world!"
        run.process.terminate()
        assert run.process.wait(PATIENCE) == 0

    assert set(serve.status().applications) == {"theirs"}
    with pytest.raises(HTTPError, match="404"):
        get(url)


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["deploy", "main:app"], "Start one with `localray start --head`"),
        (["status", "-a", "http://far.example:8265"], "not a dashboard's URL"),
        (["run", "absent.yaml"], "Cannot read absent.yaml"),
        (["run", "main.py"], "as in main:app"),
        (["run", "main:app", "who"], "must be KEY=VALUE"),
    ],
)
def test_a_wrong_command_is_explained(arguments, phrase):
    assert phrase in commands.run("serve", *arguments, status=1)


@pytest.fixture
def load(monkeypatch):
    Path("things.py").write_text(
        "from pydantic import BaseModel\n"
        "from localray import serve\n"
        "class Arguments(BaseModel): size: int\n"
        "@serve.deployment\n"
        "class Model: pass\n"
        "app, number = Model.bind(), 3\n"
        "def typed(arguments: Arguments): return Model.bind(arguments.size)\n"
        "def bare(): pass\n"
    )
    Path("broken.py").write_text("import absent_library\n")
    monkeypatch.syspath_prepend(".")
    yield loading.load
    sys.modules.pop("things", None)


def test_a_builder_gets_the_model_that_it_is_annotated_with(load):
    assert load("things:typed", {"size": "7"}).args == (7,)


@pytest.mark.parametrize(
    ("path", "args", "phrase"),
    [
        ("absent:app", {}, "There is no module 'absent'"),
        ("broken:app", {}, r'(?s)Importing broken failed.\n[^\n]*\n  File "[^"]*broken.py"'),
        ("things:ap", {}, "Did you mean 'app'"),
        ("things:Model", {}, r"result of its \.bind\(\)"),
        ("things:number", {}, "not an application"),
        ("things:app", {"size": 1}, "is built already"),
        ("things:bare", {}, "exactly one parameter"),
        ("things:typed", {"size": "big"}, "valid integer"),
    ],
)
def test_an_import_path_that_leads_to_no_application_is_explained(load, path, args, phrase):
    with pytest.raises(ConfigError, match=phrase):
        load(path, args)
