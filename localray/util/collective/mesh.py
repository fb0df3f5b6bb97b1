"""A socket from each rank to every other, on which the ranks meet before each step.

No values travel here. A rank says what it is about to do, and goes on once the others have said the
same. So a dead rank, a late one and a different call all show up in one place, whichever way the
values take, and the system calls order the ranks' accesses to shared memory.
"""

from __future__ import annotations

import logging
import socket
from collections.abc import Iterable, Sequence
from contextlib import suppress

from localray.core.clock import now
from localray.core.spinning import Spinner
from localray.overview import nodes
from localray.protocol.specs import Endpoint
from localray.protocol.wire import SEND_FLAGS
from localray.transport import sockets
from localray.util.collective.calls import FRAME_SIZE, Call, Farewell, GroupError, unpack

FIRST_NOTICE = 5.0  # Seconds
LONGEST_WAIT = 1800.0  # As in torch.distributed.

_REVIEW_INTERVAL = 1000  # Milliseconds
_SPIN = 200e-6  # Seconds. It is longer than a peer takes over a piece of a large array.

logger = logging.getLogger("localray.util.collective")


class Link:
    def __init__(self, rank: int, place: Endpoint, sock: socket.socket) -> None:
        self.rank = rank
        self.place = place
        self.socket = sock
        sock.setblocking(True)
        self.poll = sockets.read_poller(sock)

    def send(self, frame: bytes) -> None:
        """It never waits, since no rank is more than two frames ahead of another."""
        try:
            self.socket.sendall(frame, SEND_FLAGS)
        except OSError:
            pass  # The next read gives the peer's farewell, or shows that there was none.

    def receive(self, flags: int = 0) -> bytes:
        try:
            return self.socket.recv(FRAME_SIZE, socket.MSG_WAITALL | flags)
        except OSError:
            return b""


class Mesh:
    def __init__(self, group_name: str, rank: int) -> None:
        self.rank = rank
        self.links: dict[int, Link] = {}
        self.farewell = ""  # Why this rank has left, once it has.
        self._group_name = group_name
        self._spinner = Spinner(_SPIN)
        # Each notice doubles this, so a program whose ranks are often late is soon left in peace.
        self._notice_after = FIRST_NOTICE

    def meet(self, call: Call, links: Sequence[Link]) -> None:
        """Returns once these ranks have got as far as this one. Raises GroupError."""
        frame = call.frame
        for link in links:
            link.send(frame)
        for position, link in enumerate(links):
            if not self._spinner.spin(link.poll, 0):
                self.wait(call, links[position:])
            if (answer := link.receive()) != frame:
                self.check(call, link, answer)

    def wait(self, call: Call, links: Sequence[Link]) -> None:
        """Wait until the first link can be read, and meanwhile keep an eye on the others."""
        start = now()
        while not links[0].poll(_REVIEW_INTERVAL):
            if silent := self.review(call, links):
                self.note_delay(call, [link.rank for link in silent], now() - start)

    def review(self, call: Call, links: Iterable[Link]) -> list[Link]:
        """Those that have said nothing yet. Raises GroupError if one is lost, or disagrees."""
        silent = []
        for link in links:
            if link.poll(0):
                self.check(call, link, link.receive(socket.MSG_PEEK))
            else:
                silent.append(link)
        # The sockets of a host that has lost its power stay open.
        living = {node["NodeID"] for node in nodes() if node["Alive"]}
        for link in silent:
            if link.place.node.hex() not in living:
                raise GroupError(f"Rank {link.rank} has died with its node, at {link.place.ip}.")
        return silent

    def check(self, call: Call, link: Link, answer: bytes) -> None:
        theirs = self._read(link, answer)
        if not call.matches(theirs):
            (low, first), (high, second) = sorted(
                [(self.rank, str(call)), (link.rank, str(theirs))]
            )
            raise GroupError(
                f"Rank {low} called {first}, but rank {high} called {second}. The ranks must make "
                "the same calls in the same order, on arrays of the same type and shape."
            )

    def check_present(self, links: Iterable[Link]) -> None:
        """Raises GroupError if one of these is known to have gone, or this rank has."""
        if self.farewell:
            raise GroupError(self.farewell)
        for link in links:
            if link.poll(0):
                self._read(link, link.receive(socket.MSG_PEEK))

    def note_delay(self, call: Call, ranks: Sequence[int], seconds: float, why: str = "") -> None:
        """Say whom this rank waits for, if that is due. Raises GroupError in the end."""
        if seconds < min(self._notice_after, LONGEST_WAIT):
            return
        text = f"{self.describe_delay(call, ranks, seconds)} {why}".rstrip()
        if seconds >= LONGEST_WAIT:
            raise GroupError(text)
        self._notice_after = 2 * seconds
        logger.warning("Collective group %r: %s", self._group_name, text)

    def describe_delay(self, call: Call, ranks: Sequence[int], seconds: float) -> str:
        whom = f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks))}"
        return f"Rank {self.rank} has waited {seconds:.0f} s for {whom} in {call}."

    def leave(self, reason: str) -> None:
        """Tell the others why. This also wakes a thread of this process that waits for them."""
        self.farewell = self.farewell or reason
        frame = Farewell(self.farewell).frame
        for link in list(self.links.values()):
            link.send(frame)
            with suppress(OSError):
                link.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        while self.links:
            self.links.popitem()[1].socket.close()

    def _read(self, link: Link, answer: bytes) -> Call:
        if len(answer) < FRAME_SIZE:
            raise GroupError(f"Rank {link.rank}, at {link.place.ip}, has died or was cut off.")
        message: Call | Farewell = unpack(answer)
        if isinstance(message, Farewell):
            raise GroupError(message.reason)
        return message
