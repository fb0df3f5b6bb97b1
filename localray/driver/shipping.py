"""Turns a job's `working_dir` and `py_modules` into packages, and hands those to control."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from localray.shipping import env_fields, runtime_env

if TYPE_CHECKING:
    from localray.client.client import Client

_CHUNK = 2**20  # Control's other work waits for no more than this at a time.


class Shipment:
    """Packs at once, so that a mistake is reported before any process starts."""

    def __init__(self, env: Mapping[str, Any] | None) -> None:
        self.archives: dict[str, bytes] = {}  # By URI.
        fields = env_fields.normalize("runtime_env", env or {})
        self._excludes = fields.pop("excludes", [])
        if "working_dir" in fields:
            fields["working_dir"] = self._add("working_dir", fields["working_dir"])
        if "py_modules" in fields:
            fields["py_modules"] = [self._add("py_modules", it) for it in fields["py_modules"]]
        self.env = runtime_env.inherit(runtime_env.EMPTY, fields)  # It has URIs for paths.

    def deliver(self, client: Client) -> None:
        """Make the job a holder of its packages, and send those that control lacks."""
        from localray.protocol.messages import HoldPackage, WritePackage

        for uri in runtime_env.shipped(self.env):
            if client.control.ask(HoldPackage(uri)):
                continue
            if (archive := self.archives.get(uri)) is None:
                raise ValueError(
                    f"This cluster has no {uri}. A package lasts only as long as the jobs that use "
                    "it. Give the path that it was made from."
                )
            starts = range(0, len(archive), _CHUNK)
            for index, start in enumerate(starts):
                client.control.ask(
                    WritePackage(uri, index, len(starts), archive[start : start + _CHUNK])
                )

    def _add(self, field: str, source: str) -> str:
        if env_fields.is_uri(source):
            return source
        import hashlib

        try:
            archive, suffix = self._pack(field, source)
        except (OSError, ValueError) as error:
            raise ValueError(f"Cannot ship {source!r} for {field}: {error}.") from None
        uri = env_fields.SHIPPED + hashlib.sha256(archive).hexdigest() + suffix
        self.archives[uri] = archive
        return uri

    def _pack(self, field: str, source: str) -> tuple[bytes, str]:
        from pathlib import Path

        from localray.driver import selection
        from localray.shipping import archives

        path, is_module = Path(os.path.abspath(os.path.expanduser(source))), field == "py_modules"
        suffixes = (".py", ".whl", *env_fields.ARCHIVES) if is_module else env_fields.ARCHIVES
        if path.is_dir():
            select = selection.of_package if is_module else selection.of_working_dir
            return archives.pack(select(path, self._excludes)), ".zip"
        if not path.exists():
            raise ValueError(f"{path} does not exist")
        if not path.name.endswith(suffixes) or not path.is_file():
            raise ValueError(f"it must be a directory or a {' or '.join(suffixes)} file")
        if path.suffix == ".py":
            return archives.pack({path.name: path}), ".zip"
        return archives.read(path), ".whl" if path.suffix == ".whl" else ".zip"
