"""`init` and `shutdown`. What is slow to import waits until a new runtime is on its way."""

from __future__ import annotations

import atexit
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from localray.client import current
from localray.cluster.launch import Head
from localray.core import real_ray, shortages, system
from localray.core.text import check_name
from localray.driver import arguments, leaving, submitted, tools
from localray.driver.context import RayContext
from localray.driver.shipping import Shipment
from localray.driver.wishes import Wishes
from localray.exceptions import RaySystemError
from localray.job_config import JobConfig
from localray.protocol.addresses import LOCAL_IP
from localray.shipping import runtime_env as envs
from localray.transport import directories, discovery, sockets

if TYPE_CHECKING:
    from localray.client.client import Client
    from localray.client.logging_config import LoggingConfig

LOCAL_MODE = "LOCALRAY_LOCAL_MODE"


def init(
    address: str | None = None,
    *,
    num_cpus: int | None = None,
    num_gpus: int | None = None,
    resources: dict[str, float] | None = None,
    labels: dict[str, str] | None = None,
    object_store_memory: float | None = None,
    object_spilling_directory: str | os.PathLike[str] | None = None,
    local_mode: bool | None = None,
    ignore_reinit_error: bool = False,
    include_dashboard: bool | None = None,
    dashboard_host: str = LOCAL_IP,
    dashboard_port: int | None = None,
    job_config: JobConfig | None = None,
    configure_logging: bool = True,
    logging_level: int | str = "info",
    logging_format: str | None = None,
    logging_config: LoggingConfig | None = None,
    log_to_driver: bool | None = None,
    namespace: str | None = None,
    runtime_env: Mapping[str, Any] | None = None,
    _memory: float | None = None,
    _metrics_export_port: int | None = None,
    _node_ip_address: str | None = None,
    _system_config: Mapping[str, Any] | None = None,
    _temp_dir: str | os.PathLike[str] | None = None,
    **kwargs: Any,
) -> RayContext:
    """Start a private runtime, or join the one at `address` or RAY_ADDRESS.

    A private runtime ends with this process. The first remote call makes one if there is none.
    With `local_mode`, its workers are threads of this process, which debuggers and mocks can see.
    """
    real_ray.watch()  # Under pytest, the warning has waited until localray is used.
    arguments.check_others(kwargs, known=init.__kwdefaults__ or ())
    if not isinstance(job_config := job_config or JobConfig(), JobConfig):
        raise TypeError(f"job_config must be a JobConfig, but got {job_config!r}.")
    namespace = job_config.ray_namespace if namespace is None else namespace
    runtime_env = job_config.runtime_env if runtime_env is None else runtime_env
    if namespace is not None:
        check_name("namespace", namespace)
    envs.check("runtime_env", runtime_env)
    if not isinstance(address, str | None):
        raise TypeError(f"address must be a str such as 'local', but got {address!r}.")
    if local_mode:
        from localray.client import portability

        portability.note("init(local_mode=True)")
    if _system_config:
        from localray.client import portability

        portability.note_settings(_system_config)
    if local_mode and address not in (None, "", "local"):
        raise ValueError(f"local_mode cannot join the cluster at {address}. Leave one of them out.")
    address, was_found = _resolve("local" if local_mode else address)
    if local_mode is None:
        local_mode = address == "local" and os.environ.get(LOCAL_MODE) == "1"
    wants_output = os.environ.get("RAY_LOG_TO_DRIVER") != "0"
    if log_to_driver is not None:
        wants_output = bool(log_to_driver)
    logging = ""
    logging_config = job_config.py_logging_config if logging_config is None else logging_config
    if logging_config is not None:
        from localray.client import logging_config as structured

        logging = structured.encode(logging_config)
    shape: dict[str, Any] = {
        "num_cpus": num_cpus,
        "num_gpus": num_gpus,
        "memory": _memory,
        "object_store_memory": object_store_memory,
        "resources": resources,
        "labels": labels,
    }

    with current.changing:
        if current.client:
            if ignore_reinit_error:
                return _describe(current.client)
            raise RuntimeError(
                "init() was called twice, or after a call such as put() had started a runtime. "
                "Call shutdown() first, or pass ignore_reinit_error=True."
            )
        if local_mode:
            from localray.local.workers import check_environment

            check_environment(envs.inherit(envs.EMPTY, runtime_env))
        inherited = submitted.Inheritance(runtime_env)
        if address != "local":
            inherited = submitted.inherit(runtime_env)
        shipment = Shipment(inherited.runtime_env)
        job = Wishes(namespace, shipment.env, job_config._actor_lifetime, logging, wants_output)
        job = job._replace(submission=inherited.mark, secrets=inherited.secrets)
        if search_path := (*job_config.code_search_path, *job_config._py_driver_sys_path):
            job = job._replace(search_path=search_path)
        if merger := None if local_mode else tools.coverage_merger():
            job = job._replace(coverage=merger.settings())
        system.fill_standard_streams()
        if address == "local":
            arguments.check_private_ip(_node_ip_address)
            if _metrics_export_port is not None:
                from localray.core.config import with_metrics

                _system_config = with_metrics(_system_config)
            places = (object_spilling_directory, _temp_dir)
            with _explaining_shortages():
                client = _start(job, _system_config, shape, *places, in_threads=bool(local_mode))
        else:
            arguments.refuse_node_options(address, {**shape, "_system_config": _system_config})
            with _explaining_shortages():
                client = _join(job, address)
        try:
            tools.offer_terminal(client)
            if merger:
                merger.serve(client)
            shipment.deliver(client)
        except BaseException:
            client.close()
            raise
        current.client, current.forked = client, False
        client.depositor.take_charge()
        atexit.unregister(shutdown)
        atexit.register(shutdown)

    try:
        if configure_logging:
            client.console.configure(logging_level, logging_format)
    except (TypeError, ValueError) as error:
        shutdown()
        raise ValueError(f"Bad logging_level or logging_format: {error}.") from None
    if logging:
        structured.apply(logging)
    if was_found:
        notice = f"Joined the cluster that `localray start` made, at {address}."
        client.reactor.call_soon(client.console.notify, notice)
    # As on Ray, a program that joins a cluster leaves the metrics to whoever started it.
    metrics_port = _metrics_export_port if address == "local" else None
    if include_dashboard or metrics_port is not None:
        from localray.driver import dashboard

        try:
            if include_dashboard:
                dashboard.include(client, dashboard_host, dashboard_port)
            if metrics_port is not None:
                dashboard.include_metrics(client, metrics_port)
        except BaseException:
            shutdown()
            raise
    return _describe(client)


def shutdown(*, wait_for_processes: bool = False, _exiting_interpreter: bool = False) -> None:
    """Leave the runtime, and end it if `init` started it. Its processes are always waited for."""
    with current.changing:
        client = current.client
        if client is None or client.context.is_worker:
            return
        try:
            if not client.control.failure:
                client.collect_coverage()
                leaving.await_output(client)
        finally:
            current.client = None
            client.close()


def is_initialized() -> bool:
    """Whether this process is connected to a runtime, as a worker always is."""
    return current.client is not None


def _resolve(address: str | None) -> tuple[str, bool]:
    """The address to use, and whether it is one that the user did not ask for."""
    address = address or os.environ.get("RAY_ADDRESS")
    if address:
        return discovery.resolve_auto() if address == "auto" else address, False
    started = discovery.started_clusters()
    return (started[0], True) if started else ("local", False)


@contextmanager
def _explaining_shortages() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if cause := shortages.cause(error, directories.socket_root()):
            raise RaySystemError(f"localray failed to start. {cause}.") from None
        raise


def _join(job: Wishes, address: str) -> Client:
    from localray.core.config import load_config
    from localray.driver.joining import join

    access, sock = discovery.reach(address)
    return join(access, sock, job, load_config(None).raylet_start_wait_time_s)


def _start(
    job: Wishes,
    settings: Mapping[str, Any] | None,
    shape: dict[str, Any],
    spill_directory: object,
    temp_directory: object,
    *,
    in_threads: bool,
) -> Client:
    temp = None if temp_directory is None else directories.writable("_temp_dir", temp_directory)
    spill = temp
    if spill_directory:
        spill = directories.writable("object_spilling_directory", spill_directory)
    if in_threads:
        from localray.local.runtime import LocalRuntime
    cluster = LocalRuntime() if in_threads else Head(keep_logs_in=temp)
    try:
        from localray.cluster.node_spec import node_spec
        from localray.core.config import load_config
        from localray.driver.joining import join

        # On one node a lost object is a lost driver, so lineage would only take up memory.
        config = load_config(settings, lineage_pinning_enabled=False)
        cluster.found(config, node_spec(config, **shape, spill_root=spill))
        sock = sockets.connect_patiently(cluster.access.control.path)
        client = join(cluster.access, sock, job, config.raylet_start_wait_time_s)
    except BaseException as error:
        last_words = cluster.stop(force=True)
        if isinstance(error, ConnectionError | FileNotFoundError):
            output = f"Its processes wrote:\n{last_words}" if last_words else "It wrote nothing."
            raise RaySystemError(f"The runtime failed to start. {error} {output}") from None
        raise
    client.after_close.append(cluster.stop)
    if not isinstance(cluster, Head):
        cluster.enter(client)
    return client


def _describe(client: Client) -> RayContext:
    context = client.context
    info = {
        "address": context.address,
        "gcs_address": context.address,
        "node_id": context.node.id.hex(),
        "node_ip_address": context.access.ip,
        "webui_url": context.dashboard_url or "",
    }
    return RayContext(info, shutdown, context.dashboard_url)
