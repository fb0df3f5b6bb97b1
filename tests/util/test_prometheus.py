"""The runtime's own metrics, as a real Prometheus reads them."""

import http.client
import json
import os
import re
import shutil
import subprocess
import time
from urllib.parse import urlencode, urlsplit

import numpy as np
import pytest

import localray as ray
from localray import data, serve
from localray.util.metrics import Histogram
from tests.support import PATIENCE, wait_until
from tests.util.test_metrics import empty_table, notice  # noqa: F401

ODD = 'a"} 1\n\\é'

pytestmark = pytest.mark.skipif(not shutil.which("prometheus"), reason="needs Prometheus")


def get(place, path):
    connection = http.client.HTTPConnection(place, timeout=PATIENCE)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read()
    finally:
        connection.close()


class Prometheus:
    def __init__(self, place):
        self._place = place

    def value(self, query):
        status, body = get(self._place, f"/api/v1/query?{urlencode({'query': f'sum({query})'})}")
        assert status in (200, 503), body  # The latter is while it starts.
        found = json.loads(body)["data"]["result"] if status == 200 else []
        return float(found[0]["value"][1]) if found else None

    def expect(self, wanted):
        """Wait until the sum of each query's series is its value."""
        deadline = time.monotonic() + 2 * PATIENCE  # It finds its first target after five seconds.
        while (seen := {query: self.value(query) for query in wanted}) != wanted:
            assert time.monotonic() < deadline, {q: v for q, v in seen.items() if v != wanted[q]}
            time.sleep(0.25)


@pytest.fixture
def prometheus(tmp_path, capfd):
    """One that scrapes a fresh runtime."""
    ray.init("local", num_cpus=2, object_store_memory=200 * 2**20, _metrics_export_port=0)
    target = notice(capfd, r"127\.0\.0\.1:\d+(?=/metrics)")
    job = {"job_name": "localray", "static_configs": [{"targets": [target]}]}
    # A scrape may last no longer than the interval, and a busy machine needs time.
    config = {"global": {"scrape_interval": "2s"}, "scrape_configs": [job]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    log = tmp_path / "prometheus.log"
    flags = (
        "--config.file=config.json",
        "--storage.tsdb.path=db",
        "--web.listen-address=127.0.0.1:0",
    )
    with (
        log.open("w") as output,
        subprocess.Popen(["prometheus", *flags], cwd=tmp_path, stderr=output) as server,
    ):
        try:
            listening = re.compile(r'"Listening on".*?(127\.0\.0\.1:\d+)')
            found = wait_until(lambda: listening.search(log.read_text()), "Prometheus listens")
            yield Prometheus(found[1])
        finally:
            server.kill()
            ray.shutdown()


def test_it_reads_tasks_actors_the_store_nodes_and_data(prometheus, gate):
    crash = ray.remote(max_retries=1)(lambda: os._exit(1)).options(name="crash")
    ray.wait([crash.remote()])
    ray.get([ray.remote(abs).options(name=ODD).remote(n) for n in range(3)])
    for _ in range(2):
        dataset = data.range(100, override_num_blocks=2)
        dataset.set_name("numbers")
        dataset.take_all()
    actor = ray.remote(num_cpus=0)(type("Keeper", (), {})).remote()
    ray.util.placement_group([{"CPU": 9}])
    stored = ray.put(np.zeros(2**24, np.uint8))
    hold = ray.remote(gate.pass_through).options(name="hold")
    refs = [hold.remote() for _ in range(3)]
    Histogram("wait", "Two\nlines.", [0.5], ("path",)).observe(0.25, {"path": ODD})

    prometheus.expect(
        {
            f'ray_tasks{{Name={json.dumps(ODD)},State="FINISHED"}}': 3,
            'ray_tasks{Name="crash",State="FAILED",IsRetry="0"}': 1,
            'ray_tasks{Name="crash",State="FAILED",IsRetry="1"}': 1,
            'ray_tasks{Name="hold",State="RUNNING"}': 2,
            'ray_tasks{Name="hold",State=~"PENDING.*"}': 1,
            'ray_actors{Name="Keeper",State="ALIVE"}': 1,
            'ray_placement_groups{State="PENDING"}': 1,
            'ray_jobs{Type="DRIVER",State="RUNNING"}': 1,
            'ray_nodes{State="ALIVE"}': 1,
            'ray_resources{Name="CPU",State="USED"}': 2,
            'ray_resources{Name="CPU",State="AVAILABLE"}': 0,
            'floor(ray_object_store_memory{Location="MMAP_SHM"} / 2^24)': 1,
            "ray_object_store_used_memory + ray_object_store_available_memory": 200 * 2**20,
            "ray_node_mem_used < bool ray_node_mem_total": 1,
            'ray_data_output_rows{dataset="numbers"}': 200,
            "ray_data_num_tasks_finished": 4,
            "ray_data_num_tasks_running": 0,
            f'ray_wait_bucket{{path={json.dumps(ODD)},le="0.5"}}': 1,
        }
    )
    gate.open()
    ray.get(refs)
    ray.kill(actor)
    del stored

    prometheus.expect(
        {
            'ray_tasks{Name="hold"}': 3,
            'ray_tasks{Name="hold",State="FINISHED"}': 3,
            'ray_actors{State="ALIVE"}': None,
            'floor(ray_object_store_memory{Location="MMAP_SHM"} / 2^24)': 0,
        }
    )


def test_it_reads_serve_and_each_response_counts_once(prometheus, gate):
    @serve.deployment
    class Shop:
        def __call__(self, request):
            return 1 / int(request.query_params["n"])

        def hold(self):
            gate.pass_through()

    serve.start(http_options={"port": 0})
    shop = serve.run(Shop.bind(), name="shop", route_prefix="/buy")
    place = urlsplit(serve.get_url("shop")).netloc
    statuses = [get(place, path)[0] for path in ("/buy/a?n=1", "/buy/b?n=1", "/buy?n=0", "/none")]
    held = shop.hold.remote()

    assert statuses == [200, 200, 500, 404]
    own = 'application="shop",route="/buy"'
    prometheus.expect(
        {
            "ray_serve_num_http_requests_total": 4,
            f'ray_serve_num_http_requests_total{{{own},method="GET",status_code="200"}}': 2,
            f'ray_serve_num_http_error_requests_total{{{own},error_code="500"}}': 1,
            'ray_serve_num_http_error_requests_total{route="",error_code="404"}': 1,
            "ray_serve_http_request_latency_ms_count": 4,
            f'ray_serve_deployment_request_counter_total{{{own},deployment="Shop"}}': 2,
            'ray_serve_deployment_error_counter_total{exception_type="ZeroDivisionError"}': 1,
            "ray_serve_deployment_processing_latency_ms_count": 3,
            "ray_serve_replica_processing_queries": 1,
            "ray_serve_deployment_replica_healthy": 1,
        }
    )
    gate.open()
    held.result()

    prometheus.expect(
        {"ray_serve_deployment_request_counter_total": 3, "ray_serve_replica_processing_queries": 0}
    )
