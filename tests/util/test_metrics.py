"""User metrics: what is recorded, how it is read, and the Prometheus endpoint."""

import math
import re
import socket
import sys
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import pytest

import localray as ray
from localray.client import metrics as recording
from localray.control import deposits, tally
from localray.protocol.messages import DepositMetrics, TaskCount
from localray.util.metrics import Counter, Gauge, Histogram
from tests.cli.test_cli import START, localray
from tests.support import PATIENCE, wait_until


@pytest.fixture(autouse=True)
def empty_table():
    recording.table.clear()
    yield
    recording.table.clear()


def recorded():
    """This process's series, as {name: {tag values: numbers}}."""
    (process,) = recording.table.report(b"id")
    return {metric.name: dict(metric.series) for metric in process.metrics}


def scrape(url, **headers):
    with build_opener(ProxyHandler({})).open(
        Request(url, None, headers), timeout=PATIENCE
    ) as reply:
        return re.sub(r',?WorkerId="\w+"', "", reply.read().decode())


def notice(capfd, pattern):
    seen = []

    def look():
        seen.append(capfd.readouterr().err)
        return re.search(pattern, "".join(seen))

    return wait_until(look, f"the driver has printed {pattern}")[0]


@pytest.mark.parametrize("local_mode", [False, True])
def test_the_values_of_every_process_are_collected_once(local_mode):
    ray.init("local", num_cpus=1, local_mode=local_mode)
    served = Counter("served", "Requests.", ("model",)).set_default_tags({"model": "a"})

    @ray.remote
    class Server:
        def work(self, served):
            served.inc(2)
            served.inc(tags={"model": "b", "undeclared": "dropped"})
            Gauge("depth").set(7)
            Gauge("depth").set(np.float32(3))
            Gauge("depth").set(None)
            for seconds in (0.5, 1, 3, 99):
                Histogram("seconds", boundaries=[10, 1]).observe(seconds)

    server = Server.remote()
    ray.get(server.work.remote(served))
    served.inc()

    depth, seconds, *counts = ray.util.collect_metrics()
    assert (depth.kind, depth.value) == ("gauge", 3)
    assert (seconds.value, seconds.buckets) == (103.5, {1: 2, 10: 3, math.inf: 4})
    assert sum(sample.value for sample in counts if sample.tags == {"model": "a"}) == 3
    assert [sample.value for sample in counts if sample.tags == {"model": "b"}] == [1]
    assert len({sample.worker_id for sample in counts}) == (1 if local_mode else 2)


@pytest.mark.parametrize(
    ("mistake", "error", "phrase"),
    [
        (lambda: Counter(""), ValueError, "Empty name is not allowed"),
        (lambda: Counter(3), TypeError, "must be a str"),
        (lambda: Counter("a", tag_keys=["x"]), TypeError, "tag_keys should be a tuple"),
        (lambda: Counter("a", tag_keys=(1,)), TypeError, "Tag keys must be str"),
        (lambda: Counter("a").inc(0), ValueError, "value must be >0"),
        (lambda: Counter("a").inc(math.nan), ValueError, "value must be >0"),
        (lambda: Counter("a").inc("1"), TypeError, "value must be int or float"),
        (lambda: Counter("a", "", ("x",)).inc(), ValueError, r"Missing value for tag key\(s\): x"),
        (lambda: Counter("a", "", ("x",)).inc(1, {"x": 1}), TypeError, "Tag values must be str"),
        (lambda: Counter("a", "", ("x",)).inc(1, ["x"]), TypeError, "must be a dict"),
        (lambda: Gauge("a").set_default_tags({"y": "1"}), ValueError, "Unrecognized tag key y"),
        (lambda: Gauge("a", "", ("__name__",)), ValueError, "holds a metric's name"),
        (lambda: Histogram("a"), ValueError, "boundaries argument should be provided"),
        (lambda: Histogram("a", "", [1, 0]), ValueError, "`boundaries` argument at index 1"),
        (lambda: Histogram("a", "", [1], ("le",)), ValueError, "names a histogram's buckets"),
        (lambda: Histogram("a", "", [1]).observe(None), TypeError, "must be int or float"),
    ],
)
def test_a_mistake_is_named_and_records_nothing(mistake, error, phrase):
    with pytest.raises(error, match=phrase):
        mistake()

    assert not recording.table.report(b"id")


def test_a_name_that_prometheus_would_refuse_is_repaired():
    with pytest.warns(UserWarning, match="'9 lives.left' is recorded as '_9_lives_left'"):
        gauge = Gauge("9 lives.left")
    gauge.set(1)

    assert recorded() == {"_9_lives_left": {(): [1]}}
    assert gauge.info["name"] == "9 lives.left"


def test_tag_values_past_the_bound_are_counted_together():
    visits = Counter("visits", tag_keys=("user",))

    with pytest.warns(UserWarning, match="too many combinations") as caught:
        for user in range(recording.MOST_SERIES + 50):
            visits.inc(tags={"user": str(user).ljust(1000)})
    visits.inc(tags={"user": "0".ljust(1000)})

    series = recorded()["visits"]
    assert len(caught) == 1
    assert len(series) == recording.MOST_SERIES + 1
    assert (series["(other)",], series["0".ljust(recording.LONGEST_TAG),]) == ([50], [2])


def test_names_past_the_bound_are_dropped_with_a_warning():
    with pytest.warns(UserWarning, match="records no further ones"):
        for number in range(recording.MOST_METRICS + 1):
            Gauge(f"gauge_{number}").set(1)

    assert len(recorded()) == recording.MOST_METRICS


def test_the_endpoint_speaks_prometheus_and_keeps_text_as_text(capfd):
    ray.init("local", num_cpus=1, _metrics_export_port=0)
    url = notice(capfd, r"http://127\.0\.0\.1:\d+/metrics")
    Counter("hits", "Two\nlines.", ("path",)).inc(2, {"path": 'a"} 1\n\\é\ud800'})
    Gauge("room").set(math.inf)
    Histogram("wait", boundaries=[0.5]).observe(0.25)

    assert re.findall(r"^(?:# \w+ )?ray_(?:hits|room|wait).*", scrape(url), re.MULTILINE) == [
        r"# HELP ray_hits_total Two\nlines.",
        "# TYPE ray_hits_total counter",
        r'ray_hits_total{path="a\"} 1\n\\é\\ud800"} 2.0',
        "# HELP ray_room ",
        "# TYPE ray_room gauge",
        "ray_room{} +Inf",
        "# HELP ray_wait ",
        "# TYPE ray_wait histogram",
        'ray_wait_bucket{,le="0.5"} 1',
        'ray_wait_bucket{,le="+Inf"} 1',
        "ray_wait_sum{} 0.25",
        "ray_wait_count{} 1",
    ]
    with pytest.raises(HTTPError, match="403"):
        scrape(url, Host="rebound.example")
    with pytest.raises(HTTPError, match="404"):
        scrape(url.replace("metrics", "None/logs"))


def test_processes_that_end_between_two_scrapes_are_still_served():
    output = localray(*START, "--metrics-export-port=0")
    url = re.search(r"http://\S+/metrics", output)[0]
    try:
        ray.init("auto")
        once = ray.remote(max_calls=1)(lambda: Counter("done").inc())
        ray.get([once.remote() for _ in range(2)])
        actor = ray.remote(type("Actor", (), {"work": lambda _: Counter("done").inc(3)})).remote()
        ray.get(actor.work.remote())
        Gauge("accuracy").set(0.5)
        Counter("done", "Another description.").inc(4)
        Counter("done").inc(6)
        ray.shutdown()

        def look():
            text = scrape(url)
            return sorted(re.findall(r"^ray_done_total{} (\d+)", text, re.MULTILINE)), text

        assert "ray_accuracy{} 0.5" in look()[1]
        wait_until(lambda: "ray_accuracy" not in look()[1], "an ended process has no gauges")
        assert look()[0] == ["1", "1", "10", "3"]
    finally:
        localray("stop")


def test_the_values_of_an_ended_process_expire():
    moment = 0
    kept = deposits.Deposits(lambda: moment)
    kept.living[b"id"] = DepositMetrics(b"id", b"totals")
    kept.forget(b"id")
    assert kept.serve() == [DepositMetrics(b"id", b"totals")]
    moment = deposits.SECONDS_KEPT
    assert not kept.serve()


def test_without_an_endpoint_the_libraries_record_nothing(runtime):
    assert ray.data.range(10).take_all()

    assert not ray.util.metrics_are_enabled() and ray.util.collect_metrics() == []


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has a second loopback address")
def test_another_address_needs_its_flag_and_is_then_served_under_any_name():
    assert "needs a --metrics-export-port" in localray(*START, "--metrics-export-host=x", status=2)
    flags = "--metrics-export-port=0", "--metrics-export-host"
    # This name is too long to be looked up.
    assert "must be an address of this host" in localray(*START, *flags, "é" * 70, status=1)

    url = re.search(r"http://\S+/metrics", localray(*START, *flags, "127.0.0.2"))[0]
    try:
        assert url.startswith("http://127.0.0.2:")
        assert "ray_cluster_active_nodes{} 1.0" in scrape(url, Host="head.example")
    finally:
        localray("stop")


def test_names_of_tasks_past_the_bound_are_counted_together():
    counts = tally.Tally()
    counts.add(TaskCount(f"task {n}", "FINISHED", False, 2) for n in range(tally.MOST_NAMES + 5))

    *own, others, running = counts.including([TaskCount("task 0", "RUNNING", False, 1)])

    assert len(own) == tally.MOST_NAMES and (others.name, others.count) == ("(other)", 10)
    assert (running.name, running.state) == ("task 0", "RUNNING")
    assert running not in counts.including([])


def test_a_taken_port_is_only_a_notice(capfd):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ray.init("local", num_cpus=1, _metrics_export_port=taken.getsockname()[1])

        assert notice(capfd, "Metrics are not served")


def test_the_endpoint_of_a_started_cluster_lasts_as_long_as_it():
    url = re.search(r"http://\S+/metrics", localray(*START, "--metrics-export-port=0"))[0]
    try:
        with ray.init():
            Gauge("here").set(1)

            assert "ray_here{} 1.0" in scrape(url)
    finally:
        localray("stop")
