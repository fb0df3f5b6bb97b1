"""`serve.metrics`."""

from urllib.request import ProxyHandler, build_opener

import pytest

import localray as ray
from localray import serve
from localray.serve import metrics


def test_a_metric_says_where_it_was_recorded(runtime):
    @serve.deployment
    class Counted:
        def __init__(self):
            self.hits = metrics.Counter("hits", tag_keys=("route", "model"))
            self.hits.set_default_tags({"model": "a"})
            metrics.Histogram("sizes", "", [1], ("kind",)).observe(5, {"kind": "b"})

        def take_a_reserved_tag(self):
            metrics.Gauge("mine", tag_keys=("replica",))

        def __call__(self, request):
            self.hits.inc()
            return serve.get_replica_context().replica_tag

    serve.start(http_options={"port": 0})
    counted = serve.run(Counted.bind(), name="shop", route_prefix="/buy")

    with build_opener(ProxyHandler({})).open(serve.get_url("shop")) as reply:
        where = {"application": "shop", "deployment": "Counted", "replica": reply.read().decode()}

    samples = {sample.name: sample for sample in ray.util.collect_metrics()}
    assert samples["hits"].tags == where | {"route": "/buy", "model": "a"}
    assert (samples["sizes"].tags, samples["sizes"].value) == (where | {"kind": "b"}, 5)
    with pytest.raises(ValueError, match="'replica' tag is reserved"):
        counted.take_a_reserved_tag.remote().result()
