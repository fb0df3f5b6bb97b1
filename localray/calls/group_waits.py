"""The refs that wait for placement groups. All refs to one group share one request to control."""

from __future__ import annotations

from functools import partial
from weakref import WeakValueDictionary

from localray.client.client import Client
from localray.client.refs import Entry
from localray.protocol.messages import AwaitGroup, CreateGroup
from localray.protocol.specs import GroupSpec
from localray.protocol.values import Failure

REMOVED = Failure("TaskPlacementGroupRemoved", "The placement group has been removed.")

_by_client: WeakValueDictionary[bytes, GroupWaits] = WeakValueDictionary()


def of(client: Client) -> GroupWaits:
    id = client.context.id
    return _by_client.get(id) or _by_client.setdefault(id, GroupWaits(client))


class GroupWaits:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._control = client.control
        # Each entry comes with its value for when the group is ready.
        self._waiting: dict[bytes, list[tuple[Entry, bytes]]] = {}
        client.control.on_membership.append(self._fail_if_stranded)  # This also keeps us alive.

    # From calling threads

    def create(self, spec: GroupSpec, value: bytes) -> Entry:
        """Ask for a new group. The entry is resolved once that is ready."""
        entry, settle = self._make_entry(), partial(self._settle, spec.id)
        self._waiting[spec.id] = [(entry, value)]
        self._control.connection.request_soon(CreateGroup(spec, when_ready=True), settle, settle)
        if self._control.own_node_failure():
            self._client.reactor.call_soon(self._fail_if_stranded)
        return entry

    def new_entry(self, group: bytes, value: bytes) -> Entry:
        entry = self._make_entry()
        self._client.reactor.call_soon(self._add, group, entry, value)
        return entry

    def any_entry(self, group: bytes) -> Entry | None:
        """One that waits already, so that a loop of short waits adds nothing."""
        waiting = self._waiting.get(group)
        return waiting[0][0] if waiting else None

    def _make_entry(self) -> Entry:
        return Entry(self._client.ids.for_object(), self._client.objects)

    # From the reactor's thread

    def _add(self, group: bytes, entry: Entry, value: bytes) -> None:
        if group in self._waiting:
            self._waiting[group].append((entry, value))
        else:
            self._waiting[group], settle = [(entry, value)], partial(self._settle, group)
            self._control.connection.request(AwaitGroup(group), settle, settle)
        self._fail_if_stranded()

    def _fail_if_stranded(self) -> None:
        """As with tasks: without a node of our own, there may never be one for the group."""
        for group in list(self._waiting) if self._control.own_node_failure() else ():
            self._settle(group)

    def _settle(self, group: bytes, is_ready: bool = False) -> None:
        control = self._control
        failure = None if is_ready else control.failure or control.own_node_failure() or REMOVED
        for entry, value in self._waiting.pop(group, ()):
            self._client.objects.resolve(entry, failure or value)
