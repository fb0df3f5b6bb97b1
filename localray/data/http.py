"""Files at `http://` and `https://` URLs. Stored Datasets name `Handler`, so it must stay here."""

from __future__ import annotations

import pyarrow as pa
import pyarrow.fs

_CONNECT_SECONDS = 30
_SILENT_SECONDS = 300


class Handler(pa.fs.FSSpecHandler):  # type: ignore[misc]
    def open_input_stream(self, path: str) -> pa.NativeFile:
        """Reads in one request, because many servers cannot send a part of a file."""
        return pa.PythonFile(self.fs.open(path, "rb", block_size=0), mode="r")


def file_system() -> pa.fs.FileSystem:
    try:
        import aiohttp
        from fsspec.implementations.http import HTTPFileSystem
    except ImportError as error:
        raise ImportError(f"Reading a URL needs {error.name}: pip install 'fsspec[http]'") from None
    # By default a whole download must take under five minutes, however slowly it is consumed.
    limits = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=_SILENT_SECONDS)
    return pa.fs.PyFileSystem(Handler(HTTPFileSystem(client_kwargs={"timeout": limits})))
