"""Every process of a chaos run takes its soft limit on descriptors for its hard limit.

localray raises a soft limit by itself, and lifting a hard limit again takes a privilege that
containers lack. This way, `prlimit` can both impose a limit and lift it.
"""

import resource

_getrlimit = resource.getrlimit


def _getrlimit_with_no_headroom(kind):
    soft, hard = _getrlimit(kind)
    return (soft, soft) if kind == resource.RLIMIT_NOFILE else (soft, hard)


resource.getrlimit = _getrlimit_with_no_headroom
