"""`localray start`."""

import json
import signal
from typing import Any

import click

from localray.cluster import directories
from localray.cluster.admin import Admin
from localray.cluster.launch import Head
from localray.cluster.node_spec import node_spec
from localray.core.config import load_config
from localray.rpc.messages import AwaitNode
from localray.rpc.sockets import LOCAL_IP
from localray.rpc.specs import NodeSpec


def _parse_json(_: click.Context, __: click.Parameter, text: str | None) -> Any:
    try:
        return json.loads(text) if text else None
    except ValueError as error:
        raise click.BadParameter(f"{text!r} is not JSON: {error}.") from None


def _parse_labels(context: click.Context, option: click.Parameter, text: str | None) -> Any:
    if not text or text.lstrip().startswith("{"):
        return _parse_json(context, option, text)
    pairs = [item.partition("=") for item in text.split(",")]
    if not all(key.strip() and sign for key, sign, _ in pairs):
        raise click.BadParameter(f"Write zone=a,disk=ssd or a JSON object, not {text!r}.")
    return {key.strip(): value.strip() for key, _, value in pairs}


@click.command()
@click.option("--head", is_flag=True, help="Start a new cluster. Required.")
@click.option("--address", hidden=True)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=6379,
    show_default=True,
    help="The port in the cluster's address, or 0 for any.",
)
@click.option("--block", is_flag=True, help="Stay, and end the cluster when interrupted.")
@click.option("--num-cpus", type=int, help="By default, those that this process may use.")
@click.option("--num-gpus", type=int, help="By default, those that this process may use.")
@click.option("--resources", callback=_parse_json, help="""Custom ones, as in '{"disk": 2}'.""")
@click.option("--labels", callback=_parse_labels, help="As in zone=a,disk=ssd.")
@click.option("--object-store-memory", type=int, help="In bytes. By default, 30% of memory.")
@click.option("--node-ip-address", default=LOCAL_IP, help=f"Only {LOCAL_IP} is possible.")
@click.option("--temp-dir", help="Spill objects here, and keep the logs here afterwards.")
@click.option("--disable-usage-stats", is_flag=True, expose_value=False, help="None are collected.")
@click.option("--include-dashboard", type=bool, help="There is none to include.")
def start(
    head: bool,
    address: str | None,
    port: int,
    block: bool,
    node_ip_address: str,
    temp_dir: str | None,
    include_dashboard: bool | None,
    **shape: Any,
) -> None:
    """Start a cluster that the programs on this machine can share."""
    if address is not None:
        raise click.UsageError(
            "--address is not supported: a node cannot join a running cluster from the command "
            "line. Use --head, or localray.cluster_utils.Cluster for several nodes."
        )
    if not head:
        raise click.UsageError("Pass --head to start a new cluster.")
    if node_ip_address not in (LOCAL_IP, "localhost", "0.0.0.0"):
        raise click.UsageError(
            f"--node-ip-address must be {LOCAL_IP}, since localray listens on no network, but got "
            f"{node_ip_address!r}. Leave it out."
        )
    try:
        config = load_config(None)
        temp = None if temp_dir is None else directories.writable("--temp-dir", temp_dir)
        node = node_spec(config, **shape, memory=None, spill_root=temp)
    except (TypeError, ValueError) as error:
        raise click.UsageError(str(error)) from None
    if include_dashboard:
        click.echo("localray has no dashboard to include.", err=True)

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it cleans up too.
    try:
        cluster = Head(keep_logs_in=temp, port=port, is_public=True, detached=not block)
    except FileExistsError:
        raise click.ClickException(
            f"{LOCAL_IP}:{port} is in use. Choose another --port, or end that cluster with "
            f"`localray stop --address {LOCAL_IP}:{port}`."
        ) from None
    cluster.launch(config, node)
    _await_node(cluster, node)
    if block:
        _stay(cluster)
    else:
        _announce(cluster, f"`localray stop --address {cluster.address}`")


def _await_node(cluster: Head, node: NodeSpec) -> None:
    try:
        with Admin(cluster.address) as admin:
            admin.ask(AwaitNode(node.id), cluster.config.raylet_start_wait_time_s)
    except BaseException as error:
        last_words = cluster.stop(force=True)
        if isinstance(error, OSError):
            message = f"The cluster failed to start. {error}\n{last_words}"
            raise click.ClickException(message) from None
        raise


def _announce(cluster: Head, ending: str) -> None:
    click.echo(f"Started a cluster at {cluster.address}")
    click.echo(f"Join it with init({cluster.address!r}), and end it with {ending}.")


def _stay(cluster: Head) -> None:
    status = 0
    try:
        _announce(cluster, "Ctrl-C")
        status = cluster.wait()
    except KeyboardInterrupt:
        pass
    finally:
        last_words = cluster.stop()
    if status:
        raise click.ClickException(f"The cluster's control process has died.\n{last_words}")
