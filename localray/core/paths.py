"""The import path of a job's workers."""

import os
import re
import sys

_INSTALLED = re.compile(r"/(site|dist)-packages(/|$)|/lib(64)?/python3[^/]*(/|$)")


def project_entries(job_path: list[bytes]) -> list[str]:
    """Those that hold the user's own code, and not the interpreter's or what is installed in it."""
    return [entry for entry in map(os.fsdecode, job_path) if not _INSTALLED.search(entry)]


def for_worker(job_path: list[bytes], is_with_driver: bool) -> list[str]:
    """Another host has its own installation, but may share the user's directories."""
    if is_with_driver:
        return list(map(os.fsdecode, job_path))
    return list(dict.fromkeys((*filter(os.path.exists, project_entries(job_path)), *sys.path)))
