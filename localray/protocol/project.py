"""A job's project: the modules beside its script, for workers whose host lacks them.

Their source is one package in control, with a chunk for each top-level module.
"""

from localray.protocol.values import Record


class Module(Record):
    directory: bytes  # The entry of the driver's import path that has it.
    filename: str
    chunk: int | None  # None if it was left out.
    is_whole: bool  # It has no data file or extension, which would have stayed behind.


class Project(Record):
    uri: str
    modules: dict[str, Module]
