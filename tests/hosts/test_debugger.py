import os
import sys

import localray as ray
from tests.hosts.support import call, on


def test_a_breakpoint_on_another_host_reaches_a_driver_that_has_no_node(lab, monkeypatch, capfd):
    head, laptop = lab.host("head"), lab.host("laptop")
    head.start()
    laptop.enter()
    ray.init(lab.address)

    def double(x):
        breakpoint()
        return 2 * x

    keyboard, terminal = os.openpty()
    with open(keyboard, "wb", 0) as keys, open(terminal) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        keys.write(b"x = 21\ncontinue\n")

        assert ray.get(call.options(**on(head)).remote(double, 1)) == 42

    assert f"ip={head.ip})" in capfd.readouterr().out
