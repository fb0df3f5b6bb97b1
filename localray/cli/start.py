"""`localray start`."""

import os
import shlex
import signal
from collections.abc import Iterator
from typing import IO, Any

import click

from localray.cli.idle_flags import idle_flags
from localray.cli.job_ports import JobPorts
from localray.cli.launching import PORT, node_options, parse_json
from localray.cluster import hosting
from localray.cluster.launch import Head, Launcher
from localray.core.config import with_metrics
from localray.protocol.addresses import LOCAL_IP
from localray.transport import directories, tokens


def _read_labels(_: click.Context, __: click.Parameter, file: IO[bytes] | None) -> dict[str, str]:
    if file is None:
        return {}
    import msgspec

    try:
        return msgspec.yaml.decode(file.read(), type=dict[str, str] | None) or {}
    except ImportError:
        raise click.BadParameter("YAML needs PyYAML. Install it, or use --labels.") from None
    except msgspec.DecodeError as error:
        raise click.BadParameter(
            f'{file.name} must have lines such as `zone: "a"`, with numbers in quotes. {error}'
        ) from None


@click.command()
@click.option("--head", is_flag=True, help="Start a new cluster.")
@click.option("--address", help="Add a node to the cluster at HOST:PORT.")
@click.option("--port", type=PORT, help="The head's port: 6379 by default, or 0 for any.")
@click.option("--node-ip-address", help="Listen only here. By default, on every interface.")
@click.option("--block", is_flag=True, help="Stay, and end what was started when interrupted.")
@node_options
@click.option("--labels-file", type=click.File("rb"), callback=_read_labels, help="YAML.")
@click.option("--memory", type=click.IntRange(min=0), help="Bytes that tasks and actors may book.")
@click.option("--object-spilling-directory", help="By default, the temp directory.")
@click.option("--system-config", callback=parse_json, help="The cluster's settings, as JSON.")
@click.option(
    "--include-dashboard",
    type=bool,
    is_flag=False,
    flag_value=True,
    help="Serve it. With false, the Jobs API is not served either.",
)
@click.option(
    "--dashboard-port",
    type=PORT,
    envvar="LOCALRAY_DASHBOARD_PORT",
    help="For the Jobs API and the dashboard, on loopback. By default 8265.",
)
@click.option("--jobs-tls-address", metavar="HOST:PORT", help="Serve the Jobs API there as HTTPS.")
@click.option("--metrics-export-port", type=PORT, help="Serve Prometheus there, on loopback.")
@click.option("--metrics-export-host", help="Serve the metrics there instead, to anyone who asks.")
@idle_flags
def start(
    head: bool,
    address: str | None,
    port: int | None,
    node_manager_port: int,
    tls: bool,
    node_ip_address: str | None,
    block: bool,
    temp_dir: str | None,
    labels_file: dict[str, str],
    memory: int | None,
    object_spilling_directory: str | None,
    system_config: dict[str, Any] | None,
    include_dashboard: bool | None,
    dashboard_port: int | None,
    jobs_tls_address: str | None,
    metrics_export_port: int | None,
    metrics_export_host: str | None,
    **shape: Any,
) -> None:
    """Start a cluster, or add a node on this host to one."""
    if head == (address is not None):
        raise click.UsageError("Pass --head to start a new cluster, or else --address to join one.")
    if port is not None and not head:
        raise click.UsageError("--port is the head's. For this node's, use --node-manager-port.")
    if system_config is not None and not head:
        raise click.UsageError("--system-config is the head's. Its settings hold for every node.")
    if jobs_tls_address is not None and not head:
        raise click.UsageError("--jobs-tls-address is the head's, which serves the Jobs API.")
    if metrics_export_host is not None and metrics_export_port is None:
        raise click.UsageError("--metrics-export-host needs a --metrics-export-port too.")
    if metrics_export_port is not None and head:
        system_config = with_metrics(system_config)

    jobs = JobPorts()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it cleans up too.
    try:
        temp = None if temp_dir is None else directories.writable("--temp-dir", temp_dir)
        spill = None
        if object_spilling_directory:
            spill = directories.writable("--object-spilling-directory", object_spilling_directory)
        if labels_file:
            shape["labels"] = {**labels_file, **(shape["labels"] or {})}
        place = shape, node_ip_address, node_manager_port, temp
        options = hosting.Options(*place, not block, memory, spill, system_config, tls)
        if address is None:
            if include_dashboard is None:
                jobs.open_plain(dashboard_port)
            if jobs_tls_address is not None:
                jobs.open_tls(jobs_tls_address)
            port = 6379 if port is None else port
            launched: Launcher = hosting.start_head(options, port, jobs.listeners)
        else:
            launched = hosting.join(options, address)
    except (TypeError, ValueError) as error:
        raise click.UsageError(str(error)) from None
    except FileExistsError as error:
        raise click.ClickException(
            f"{error} Choose another port, or end what is there with `localray stop`."
        ) from None
    except OSError as error:
        raise click.ClickException(str(error)) from None
    finally:
        jobs.close()
    if include_dashboard:
        from localray.cli.dashboard import include

        jobs.note_plain(include(launched, dashboard_port))
    if metrics_export_port is not None and head:  # The head's endpoint covers every node.
        from localray.cli.dashboard import include_metrics

        include_metrics(launched, metrics_export_port, metrics_export_host)
    if block:
        _stay(launched, jobs.notices)
    else:
        _announce(launched, f"`localray stop --address {launched.access.address}`", jobs.notices)


def _announce(launched: Launcher, ending: str, notices: list[str]) -> None:
    address = launched.access.address
    if isinstance(launched, Head):
        lines = [f"Started a cluster at {address}", "", *_joining_steps(launched), ""]
    else:
        lines = [f"Added a node to the cluster at {address}"]
    lines += notices
    lines.append(f"Programs join it with init({address!r}). End it with {ending}.")
    click.echo("\n".join(lines))


def _joining_steps(head: Head) -> Iterator[str]:
    join = f"localray start --address {head.address}{'' if head.access.identity else ' --no-tls'}"
    if head.access.ip == LOCAL_IP:
        yield "No other host can reach that address. To add a node on this one, run:"
        yield f"  {join}"
        return
    if os.environ.get(tokens.VARIABLE):
        yield f"To add a host, set {tokens.VARIABLE} there as it is set here, and run:"
        yield f"  {join}"
        return
    save = "umask 077; mkdir -p .localray; cat > .localray/token"
    yield "To add a host, copy the token to it and start a node there:"
    yield f"  ssh HOST '{save}' < {shlex.quote(tokens.path())}"
    yield f"  ssh HOST {join}"


def _stay(launched: Launcher, notices: list[str]) -> None:
    status = 0
    try:
        _announce(launched, "Ctrl-C", notices)
        status = launched.wait()
    except KeyboardInterrupt:
        pass
    finally:
        last_words = launched.stop()
    if status:
        what = "cluster's control process" if isinstance(launched, Head) else "node"
        raise click.ClickException(f"The {what} has died.\n{last_words}")
