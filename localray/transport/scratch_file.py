"""Keeps pieces of data in a file that has no name, and so cannot be left behind."""

import os
from collections import defaultdict
from typing import IO


class ScratchFile:
    """Each piece gets a slot whose size is a power of two. The unused end of a slot is a hole.

    The file exists only while it has a piece in it, which gives the disk its room back.
    """

    def __init__(self, directory: bytes) -> None:
        self.directory = os.fsdecode(directory)
        self._file: IO[bytes] | None = None
        self._end = 0
        self._pieces = 0
        self._vacant: defaultdict[int, list[int]] = defaultdict(list)  # Offsets, by slot size.

    def write(self, data: bytes) -> int:
        """Returns the offset. Raises OSError, and then has kept nothing."""
        if self._file is None:
            import tempfile

            os.makedirs(self.directory, exist_ok=True)  # Someone may have tidied it away.
            self._file = tempfile.TemporaryFile(buffering=0, dir=self.directory)  # noqa: SIM115
        slot, written = _slot_for(len(data)), 0
        if self._vacant[slot]:
            offset = self._vacant[slot].pop()
        else:
            offset, self._end = self._end, self._end + slot
        self._pieces += 1
        try:
            while written < len(data):
                written += os.pwrite(self._file.fileno(), data[written:], offset + written)
        except OSError:
            self.free(offset, len(data))
            raise
        return offset

    def read(self, offset: int, size: int) -> bytes:
        assert self._file, "a piece keeps the file open"
        return os.pread(self._file.fileno(), size, offset)

    def free(self, offset: int, size: int) -> None:
        self._vacant[_slot_for(size)].append(offset)
        self._pieces -= 1
        if not self._pieces:
            self.close()

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file, self._end, self._pieces = None, 0, 0
        self._vacant.clear()


def _slot_for(size: int) -> int:
    return 1 << (size - 1).bit_length()
