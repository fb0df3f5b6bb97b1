"""A cable with latency, made in user space, since not every kernel has netem."""

import fcntl
import os
import select
import struct
import subprocess
import sys
import time
from collections import deque

_TUNSETIFF, _TAP_WITHOUT_HEADER = 0x400454CA, 0x1002


class SlowWire:
    """Joins two new interfaces, each given as the pid of a namespace's holder and a name."""

    def __init__(self, latency, *ends):
        words = [str(latency), *(word for end in ends for word in end)]
        self._process = subprocess.Popen(
            ["unshare", "-n", sys.executable, __file__, *words], stdout=subprocess.PIPE
        )
        assert self._process.stdout.readline(), "the wire was not laid"

    def close(self):
        self._process.kill()
        self._process.communicate()


def _tap(pid, name):
    fd = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(fd, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TAP_WITHOUT_HEADER))
    subprocess.run(["ip", "link", "set", name, "netns", pid], check=True)
    return fd


def _carry(latency, one, other):
    in_flight = deque()
    while True:
        pause = max(0, in_flight[0][0] - time.monotonic()) if in_flight else None
        for fd in select.select([one, other], [], [], pause)[0]:
            frame = os.read(fd, 2**16)
            in_flight.append((time.monotonic() + latency, one + other - fd, frame))
        while in_flight and in_flight[0][0] <= time.monotonic():
            try:
                os.write(*in_flight.popleft()[1:])
            except OSError:
                continue  # That end is down.


if __name__ == "__main__":
    taps = _tap(*sys.argv[2:4]), _tap(*sys.argv[4:6])
    print("laid", flush=True)
    _carry(float(sys.argv[1]), *taps)
