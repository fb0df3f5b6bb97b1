"""One rank's end of a group, from its first call to its end."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

from localray.client.context import Context
from localray.util.collective import arrays
from localray.util.collective.calls import Call, GroupError
from localray.util.collective.joining import Board, Joining, Member
from localray.util.collective.mesh import Mesh
from localray.util.collective.route import Route


class Group:
    """Any failure ends the group for all its ranks, since they may no longer be in step."""

    def __init__(self, context: Context, member: Member) -> None:
        self.member = member
        self._context = context
        self._mesh = Mesh(member.group_name, member.rank)
        self._lock = threading.RLock()
        self._route: Route | None = None

    def run(self, call: Call, tensors: Sequence[Any] = (), written: slice = slice(0)) -> None:
        """Join first if need be. The results go into `tensors[written]`."""
        with self._lock:
            try:
                self._mesh.check_present(())
                route = self._route or self._join()
                staged = [route.buffer_of(tensor) for tensor in tensors]
                route.run(call, [buffer for buffer, _ in staged])
            except GroupError as error:
                self._leave(str(error), has_failed=True)
                name = self.member.group_name
                message = f"The collective group {name!r} has failed. {self._mesh.farewell}"
                raise RuntimeError(message) from error.__cause__
            except BaseException as error:
                reason = f"Rank {self.member.rank} was stopped in {call} by {error!r}."
                self._leave(reason, has_failed=True)
                raise
            for index in range(len(tensors))[written]:
                if staged[index][1]:
                    arrays.write_back(tensors[index], staged[index][0])

    def destroy(self) -> None:
        self._leave(f"Rank {self.member.rank} has left the group.", has_failed=False)

    def abandon(self) -> None:
        """In a forked child, whose copies of the sockets would hide its parent's death."""
        self._mesh.close()

    def _join(self) -> Route:
        place = Joining(self._context, self.member, self._mesh).run()
        board = Board(self._context, self.member.group_name)
        self._route = Route(self.member, self._mesh, place, board)
        return self._route

    def _leave(self, reason: str, *, has_failed: bool) -> None:
        self._mesh.leave(reason)
        with self._lock:
            route, self._route = self._route, None
            self._mesh.close()
            if route:
                route.close(has_failed=has_failed)
