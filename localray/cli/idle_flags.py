"""The flags of `ray start` that set up parts of Ray which localray does not have."""

from typing import Any

import click

from localray.cli.launching import F
from localray.core.lazy import HAND_OFF

_PORTS = (
    "dashboard-agent-grpc-port dashboard-agent-listen-port max-worker-port min-worker-port "
    "object-manager-port ray-client-server-port runtime-env-agent-port"
)
_TEXTS = (
    "dashboard-host include-log-monitor log-color log-style node-name plasma-directory "
    "redis-password redis-shard-ports redis-username tracing-startup-hook worker-port-list"
)
_SWITCHES = (
    "disable-usage-stats enable-object-reconstruction no-monitor no-redirect-output "
    "ray-debugger-external"
)
# Whoever gives one of these counts on its effect.
_REFUSED = (
    "autoscaling-config cgroup-path proxy-server-url system-reserved-cpu system-reserved-memory"
)


def idle_flags(command: F) -> F:
    """Accept those that can do without an effect, and refuse the others with a reason."""
    kinds: list[tuple[str, dict[str, Any]]] = [
        (_PORTS, {"type": int}),
        (_TEXTS, {}),
        (_SWITCHES, {"is_flag": True}),
        (_REFUSED, {"callback": _refuse}),
        ("enable-resource-isolation", {"is_flag": True, "callback": _refuse}),
    ]
    for names, how in kinds:
        for name in names.split():
            command = click.option(f"--{name}", hidden=True, expose_value=False, **how)(command)
    return click.option("--verbose", "-v", count=True, hidden=True, expose_value=False)(command)


def _refuse(_: click.Context, option: click.Parameter, value: object) -> None:
    if value:
        raise click.UsageError(f"{option.opts[0]} is outside localray. Leave it out. {HAND_OFF}")
