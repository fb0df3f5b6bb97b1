"""The files in a node's log directory. Control keeps each worker's latest output."""

import os
from contextlib import suppress

from localray.core.text import printable
from localray.protocol.logs import MOST_AT_ONCE, read_piece
from localray.protocol.messages import LogPiece, Output

_LARGEST_FILE = 2**29  # At this size workers.log becomes workers.log.1, which replaces the last.
_LARGEST_RUNTIME_LOG = 2**26


def append_to_log(directory: bytes, output: Output) -> None:
    """This may block, so the reactor's thread must not do it."""
    path = directory + b"/workers.log"
    if not os.path.isdir(directory):  # Somebody has deleted the logs, perhaps to make room.
        os.makedirs(directory, 0o700, exist_ok=True)
    with open(path, "a", encoding="utf-8") as log:
        log.writelines(f"({output.source}) {line}\n" for line in output.lines)
        is_full = log.tell() >= _LARGEST_FILE
    if is_full:
        os.replace(path, path + b".1")


def limit_runtime_log(directory: bytes) -> None:
    """Keep only its latest lines, once it is large. The reactor's thread must not do this.

    It is the stderr of several processes, which append to it, so it cannot be replaced.
    """
    with suppress(OSError), open(directory + b"/runtime.log", "r+b") as log:
        if log.seek(0, os.SEEK_END) >= _LARGEST_RUNTIME_LOG:
            log.seek(-MOST_AT_ONCE, os.SEEK_END)
            latest = log.read().partition(b"\n")[2]
            log.seek(0)
            log.write(b"[Earlier lines were dropped.]\n" + latest)
            log.truncate()


class LogFiles:
    """Reads the log directory. That may block, so the reactor's thread must not do it."""

    def __init__(self, directory: bytes) -> None:
        self._directory = os.fsdecode(directory)

    def sizes(self) -> dict[str, int]:
        try:
            return {
                entry.name: entry.stat().st_size
                for entry in list(os.scandir(self._directory))
                if entry.is_file(follow_symlinks=False) and printable(entry.name) == entry.name
            }
        except OSError:
            return {}

    def read(self, name: str, offset: int | None) -> LogPiece | None:
        size = self.sizes().get(name)
        if size is None:  # Only listed files are read, so no name can lead out of the directory.
            return None
        try:
            with open(os.path.join(self._directory, name), "rb") as file:
                return read_piece(lambda n, at: os.pread(file.fileno(), n, at), 0, size, offset)
        except OSError:
            return None
