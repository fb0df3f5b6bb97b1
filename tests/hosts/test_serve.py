"""Serving on a standing cluster of several hosts, each of which has a proxy."""

import http.client
import os
import urllib.request
from contextlib import closing

import localray as ray
from localray import serve
from tests.hosts.lab import need_namespaces
from tests.hosts.support import await_living, call, on
from tests.support import PATIENCE, wait_until


def test_every_host_reaches_every_replica_and_serving_outlasts_a_host(lab, impatient):
    @serve.deployment(num_replicas=2, max_replicas_per_node=1, ray_actor_options={"num_cpus": 0})
    def host_name():
        return os.uname().nodename

    def answers():
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return {opener.open(url, timeout=PATIENCE).read().decode() for _ in range(8)}

    need_namespaces()
    head, other = lab.cluster("head", "other")
    ray.init()
    serve.start(http_options={"port": 0})
    serve.run(host_name.bind())
    url = serve.get_url()
    ray.shutdown()
    ray.init()
    wait_until(lambda: list(serve.status().proxies.values()) == ["HEALTHY"] * 2, "both listen")

    for host in (head, other):
        assert ray.get(call.options(**on(host)).remote(answers)) == {"head", "other"}
    other.kill()
    await_living(1)

    assert ray.get(call.options(**on(head)).remote(answers)) == {"head"}
    wait_until(lambda: len(serve.status().proxies) == 1, "its proxy has been forgotten")


def test_the_proxy_of_a_draining_host_fails_its_health_check_and_leaves_when_unused(lab):
    def status_of(path):
        with closing(http.client.HTTPConnection(address, timeout=PATIENCE)) as connection:
            connection.request("GET", path)
            return connection.getresponse().status

    need_namespaces()
    _, other = lab.cluster("head", "other")
    ray.init()
    serve.start(http_options={"host": "0.0.0.0", "port": 8000})
    serve.run(serve.deployment(lambda request: "", name="empty").bind())
    wait_until(lambda: list(serve.status().proxies.values()) == ["HEALTHY"] * 2, "both listen")
    address = f"{other.ip}:8000"

    other.localray("drain-node")

    wait_until(lambda: status_of("/") == 200 and status_of("/-/healthz") == 503, "it says so")
    assert list(serve.status().proxies.values()) == ["HEALTHY", "DRAINING"]
    assert status_of("/") == 200
    await_living(1)
