"""The import path of a job's workers."""

import os
import re
import sys

from localray.core.real_ray import ALIAS_DIRECTORY

_INSTALLED = re.compile(r"/(site|dist)-packages(/|$)|/lib(64)?/python3[^/]*(/|$)")
_ALIAS = "/".join(("", *ALIAS_DIRECTORY.split("/")[-3:]))  # How it ends in every installation.


def project_entries(job_path: list[bytes]) -> list[str]:
    """Those that hold the user's own code, and not the interpreter's or what is installed in it."""
    entries = map(os.fsdecode, job_path)
    return [entry for entry in entries if not (_INSTALLED.search(entry) or entry.endswith(_ALIAS))]


def for_worker(job_path: list[bytes], is_with_driver: bool) -> list[str]:
    """Another host has its own installation, but may share the user's directories."""
    entries = list(map(os.fsdecode, job_path))
    if is_with_driver:
        return entries
    alias = [ALIAS_DIRECTORY for entry in entries if entry.endswith(_ALIAS)]
    shared = filter(os.path.exists, project_entries(job_path))
    return list(dict.fromkeys((*alias, *shared, *sys.path)))
