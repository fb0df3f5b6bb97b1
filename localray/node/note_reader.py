"""The daemon's end of the pipe of notes, which `store/notes.py` explains."""

from __future__ import annotations

from collections.abc import Callable

from localray.core import system
from localray.protocol.messages import Message, StopUsing, Using, Written
from localray.store.notes import NotePipe
from localray.store.store import Reader, Store
from localray.transport.reactor import Reactor

# Nobody waits for a note to be read, so while they keep coming, one wake-up serves this long.
_BATCH_SECONDS = 0.005


class NoteReader:
    def __init__(
        self, reactor: Reactor, store: Store, on_written: Callable[[bytes, bytes, bytes], None]
    ) -> None:
        self.clients: dict[bytes, Reader] = {}
        self._reactor = reactor
        self._store = store
        self._on_written = on_written
        self._pipe: NotePipe | None = None
        self._waiting: list[Callable[[], None]] = []

    def open(self, path: bytes) -> None:
        self._pipe = NotePipe.create(path)
        self._reactor.watch(self._pipe.fileno(), self._on_readable)

    def close(self) -> None:
        self._pipe = None

    def catch_up(self) -> bool:
        """Apply all notes that have been written. Returns whether there were any."""
        notes = self._pipe.read() if self._pipe else ()
        for note in notes:
            self._apply(note)
        return bool(notes)

    def after_catching_up(self, callback: Callable[[], None]) -> None:
        """Call back at the end of this turn, once the notes written until now are applied."""
        self._waiting.append(callback)
        self._reactor.before_sleep(self._serve_waiting)

    def _serve_waiting(self) -> None:
        waiting, self._waiting = self._waiting, []  # Those that come meanwhile need another read.
        self.catch_up()
        for callback in waiting:
            callback()

    def _on_readable(self, _: int = 0) -> None:
        if self._pipe:
            is_busy = self.catch_up()
            self._reactor.watch_for(self._pipe.fileno(), 0 if is_busy else system.READABLE)
            if is_busy:
                self._reactor.call_later(_BATCH_SECONDS, self._on_readable)

    def _apply(self, note: Message) -> None:
        match note:
            case Written(client, slab, id, size) if writer := self.clients.get(client):
                self._store.add_written(writer, slab, id, size)
                self._on_written(id, note.announcer, note.call)
            case Using(client, uses) if reader := self.clients.get(client):
                for number, id in uses:
                    self._store.use(reader, number, id)
            case StopUsing(client, numbers) if reader := self.clients.get(client):
                for number in numbers:
                    self._store.stop_using(reader, number)
