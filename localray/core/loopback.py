"""The check by which the dashboard and the Jobs API keep other web sites out."""

import re

_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)


def is_loopback_host(header: str) -> bool:
    """Whether a Host header names this machine. Any port will do, since a tunnel may change it.

    A site can point its own name at this machine, but then the browser sends that name.
    """
    return bool(_LOOPBACK_HOST.fullmatch(header))
