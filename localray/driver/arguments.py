"""Refuses those arguments of `init` that it cannot honour."""

from collections.abc import Iterable
from typing import Any

from localray.core.text import suggestion
from localray.protocol.addresses import LOCAL_IP

# Ray's arguments that ask for something which localray lacks, unless they are left false.
_UNSUPPORTED = (
    "cgroup_path",
    "enable_resource_isolation",
    "proxy_server_url",
    "system_reserved_cpu",
    "system_reserved_memory",
)
# Those that set up parts of Ray which have no counterpart. Libraries pass some of them always.
_WITHOUT_EFFECT = (
    "_driver_object_store_memory",
    "_enable_object_reconstruction",
    "_node_name",
    "_plasma_directory",
    "_redis_password",
    "_redis_username",
    "_skip_env_hook",
    "_tracing_startup_hook",
)


def check_others(kwargs: dict[str, Any], known: Iterable[str]) -> None:
    for name, value in kwargs.items():
        if name in _WITHOUT_EFFECT:
            continue
        if name not in _UNSUPPORTED:
            hint = suggestion(name, known)
            raise RuntimeError(f"Unknown keyword argument to init(): {name}. {hint}")
        if value:
            raise ValueError(f"localray does not support init({name}=...). Leave it out.")


def check_private_ip(ip: str | None) -> None:
    if ip not in (None, LOCAL_IP, "localhost", "0.0.0.0"):
        raise ValueError(
            f"_node_ip_address must be {LOCAL_IP}, since a private runtime listens on no network, "
            f"but got {ip!r}. Leave it out, or use `localray start --head --node-ip-address`."
        )


def refuse_node_options(address: str, options: dict[str, Any]) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise ValueError(
            f"When connecting to an existing cluster ({address}), {' and '.join(given)} must not "
            "be provided. Leave them out, or start a new one with init('local')."
        )
