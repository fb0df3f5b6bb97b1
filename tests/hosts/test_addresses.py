import localray as ray
from tests.hosts.lab import need_namespaces
from tests.hosts.support import call, on


def test_a_head_with_two_interfaces_is_reached_at_the_address_that_it_was_given(lab):
    need_namespaces()
    head, other = lab.host("head"), lab.host("other")
    # Its default route, which would be its own choice, leads where no other host can follow.
    head.shell(
        "ip link add vpn0 type veth peer name vpn1; ip addr add 10.88.0.1/24 dev vpn0; "
        "ip link set vpn0 up; ip link set vpn1 up; ip route replace default dev vpn0"
    )
    head.start(f"--node-ip-address={head.ip}")
    other.start()
    other.enter()

    ray.init(lab.address)

    assert {node["NodeManagerAddress"] for node in ray.nodes()} == {head.ip, other.ip}
    assert ray.get(call.options(**on(head)).remote(bytes, 2**20)) == bytes(2**20)
