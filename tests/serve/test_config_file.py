"""Reading Ray's YAML file, which needs no cluster."""

from dataclasses import replace

import pytest

from localray.serve.config_file import fields, plans

CLEAN = """\
http_options:
  port: 8123
applications:
  - name: café
    route_prefix: /a
    import_path: main:app
    deployments:
      - name: Model
        num_replicas: 2
        user_config: {since: 2024-01-02, size: "7"}
        ray_actor_options: {num_cpus: 0.5, memory: 1000000000}
"""

# As `serve build` of Ray 2.61 writes it.
RAYS = """\
proxy_location: EveryNode
http_options:
  host: 0.0.0.0
  port: 8000
grpc_options:
  port: 9000
  grpc_servicer_functions: []
  enable_reflection: true
logging_config:
  encoding: TEXT
  log_level: INFO
  logs_dir: null
  enable_access_log: true
  additional_log_standard_attrs: []
applications:
- name: app1
  route_prefix: /
  import_path: app1:app
  runtime_env: {}
  deployments:
  - name: B
    autoscaling_config:
      max_replicas: 2
"""


@pytest.fixture
def parse(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def parse(content):
        (tmp_path / "serve.yaml").write_bytes(content.encode() if type(content) is str else content)
        return plans.parse(fields.read("serve.yaml"))

    return parse


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"# A comment.\n---\n{CLEAN}\n\n---\n",
        CLEAN.replace("8123", '"8123"').replace(": 2\n", ": 2.0\n").replace("1000000000", "1e9"),
        CLEAN.replace("    deployments:", "    args:\n    runtime_env:\n    deployments:"),
        "x-two: &two {num_replicas: 2}\n" + CLEAN.replace("num_replicas: 2", "<<: *two"),
    ],
    ids=["clean", "windows", "utf-16", "documents", "numbers", "empty-headings", "anchors"],
)
def test_a_file_means_the_same_however_it_was_saved(parse, saved):
    plan = parse(saved)

    assert plan.http_options == {"port": 8123}
    assert [replace(each, entry=None, place="") for each in plan.applications] == [
        plans.ApplicationPlan("café", "/a", "main:app", {}, {}, None, {"Model": OPTIONS}, None, "")
    ]


OPTIONS = {
    "num_replicas": 2,
    "user_config": {"since": "2024-01-02", "size": "7"},
    "ray_actor_options": {"num_cpus": 0.5, "memory": 10**9},
}


def test_the_file_that_ray_builds_is_accepted(parse):
    plan = parse(RAYS)

    (application,) = plan.applications
    assert (plan.proxy_location, plan.http_options["host"]) == ("EveryNode", "0.0.0.0")
    assert application.overrides == {"B": {"autoscaling_config": {"max_replicas": 2}}}
    assert application.logging_config["enable_access_log"] is True


MODEL = "applications[0].deployments[0]"


@pytest.mark.parametrize(
    ("right", "wrong", "place", "phrase"),
    [
        ("num_replicas", "num_replica", f"9, {MODEL}.num_replica", "Did you mean 'num_replicas'?"),
        ("replicas: 2", "replicas: 0", f"9, {MODEL}.num_replicas", "at least 1"),
        ("replicas: 2", "replicas: two", f"9, {MODEL}.num_replicas", "must be an int"),
        ("0.5", "'0,5'", f"11, {MODEL}.ray_actor_options", "num_cpus"),
        ("num_cpus", "cpus", f"11, {MODEL}.ray_actor_options", "Did you mean 'num_cpus'?"),
        ("user_config: {", "autoscaling_config: {} #", f"8, {MODEL}", "is not allowed when"),
        ("- name: Model\n       ", "-", f"8, {MODEL}", "needs the `name`"),
        ("- name: Model", "  name: Model", "7, applications[0].deployments", "Expected a list"),
        ("8123", "81234", "2, http_options.port", "at most 65535"),
        ("/a", "a", "5, applications[0].route_prefix", "forward slash"),
        ("main:app", "main.py:app", "6, applications[0].import_path", "not an import path"),
        ("main:app", "src/main:app", "6, applications[0].import_path", "not an import path"),
        ("import_path: main:app", "", "4, applications[0]", "needs an import_path"),
        ("café", "2024", "4, applications[0].name", "Put it in quotes"),
        ("route_prefix: /a", "port: 80", "5, applications[0].port", "Move it to `http_options`"),
        (
            "route_prefix: /a",
            "runtime_env: {pips: []}",
            "5, applications[0].runtime_env.pips",
            "pip",
        ),
        ("route_prefix: /a", "name: again", "5", "'name' is given twice"),
        ("  port", "\tport", "2", "Indent with spaces"),
        ("http_options:\n  port: 8123", "target_capacity: 50", "1, target_capacity", "outside"),
        ("http_options:\n  port: 8123", "proxy_location: All", "1, proxy_location", "'HeadOnly'"),
        ("http_options:\n  port: 8123", "import_path: a:b", "1", "Make it an entry of"),
        ("applications:", "---\napplications:", "4", "A second document"),
        (
            "applications:",
            "applications:\n  - {import_path: other:app, route_prefix: /a}",
            "6, applications[1].route_prefix",
            "applications[0] has the route_prefix '/a' too",
        ),
    ],
)
def test_a_mistake_is_named_by_its_line_and_field(parse, right, wrong, place, phrase):
    with pytest.raises(fields.ConfigError) as caught:
        parse(CLEAN.replace(right, wrong))

    assert str(caught.value).startswith(f"serve.yaml, line {place}: ")
    assert phrase in str(caught.value)


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        ("", "lists no `applications`"),
        ("applications:\n", "lists no `applications`"),
        ("Just some words.", "Expected lines of `field: value`"),
        ("applications:\xa0\n- name: a", "Line 1 has a no-break space"),
        (CLEAN.encode("cp1252"), "Save it as UTF-8"),
    ],
)
def test_a_file_that_is_no_config_is_refused(parse, content, phrase):
    with pytest.raises(fields.ConfigError, match=phrase):
        parse(content)
