"""Replicas and proxies leave a node that drains."""

import localray as ray
from localray import serve
from localray.cluster import drain_nodes
from tests.cluster import support as clusters
from tests.cluster.conftest import cluster  # noqa: F401
from tests.serve.support import handle_load, http_load, replica_states, start, wait_for_replicas
from tests.support import wait_until


@serve.deployment(ray_actor_options={"num_cpus": 1})
def where(request=None):
    return ray.get_runtime_context().get_node_id()


def is_alive(node):
    return any(row["Alive"] for row in ray.nodes() if row["NodeID"] == node.node_id)


def test_traffic_moves_without_a_failed_request(cluster):  # noqa: F811
    (old,) = clusters.start(cluster, {"num_cpus": 2})
    url = start(http={})
    handle = serve.run(where.options(num_replicas=2).bind())

    with http_load(url) as by_http, handle_load(handle) as by_handle:
        by_http.wait_for(old.node_id)
        drain_nodes(old.address, [old.node_id], deadline=None)
        wait_until(lambda: replica_states("where").get("STARTING"), "successors wait for room")
        by_http.wait_for(old.node_id)
        new = cluster.add_node(num_cpus=2)
        wait_until(lambda: not is_alive(old), "the node is empty")
        wait_for_replicas("where", 2)

        # With nowhere to go, they stop before the deadline, and requests wait.
        drain_nodes(new.address, [new.node_id], deadline=6)
        wait_until(lambda: not is_alive(new), "the second node has ended")
        last = cluster.add_node(num_cpus=2)
        by_http.wait_for(last.node_id, 10)
        by_handle.wait_for(last.node_id, 10)

    assert by_http.errors == by_handle.errors == []
    serve.shutdown()
