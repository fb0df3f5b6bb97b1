"""A debugger for tasks and actors."""

import sys

__all__ = ["set_trace"]


def set_trace(breakpoint_uuid: str | None = None) -> None:
    """Stop the calling code, and open pdb for it on the driver's terminal.

    `breakpoint()` does the same in a worker's process. `breakpoint_uuid` has no effect.
    """
    from localray.debugging.debugger import stop_in

    stop_in(sys._getframe(1))
