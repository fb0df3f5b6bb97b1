"""`localray job`."""

import json
import os
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import wraps
from typing import IO, Any

import click
import msgspec

from localray.cli import asking
from localray.cli.errors import brief_errors
from localray.cli.launching import parse_json
from localray.core import text
from localray.job_submission import JobDetails, JobStatus, JobSubmissionClient, keys
from localray.job_submission.channels import RequestError

_INTERRUPTED = 130
_SIGNALLED = 128  # As in a shell, the number of the signal is added.
_ENTRYPOINT_SHOWN = 60
_ENDINGS = {
    JobStatus.SUCCEEDED: "succeeded",
    JobStatus.FAILED: "failed",
    JobStatus.STOPPED: "was stopped",
}


def _parse_object(context: click.Context, option: click.Parameter, given: str | None) -> Any:
    if not isinstance(value := parse_json(context, option, given), dict | None):
        raise click.BadParameter("""It must be a JSON object, such as '{"name": "value"}'.""")
    return value


def _parse_verify(_: click.Context, __: click.Parameter, given: str) -> str | bool:
    return {"true": True, "1": True, "false": False, "0": False}.get(given.lower(), given)


def _read_env(_: click.Context, __: click.Parameter, file: IO[bytes] | None) -> Any:
    if file is None:
        return None
    try:
        return msgspec.yaml.decode(file.read(), type=dict[str, Any] | None) or {}
    except ImportError:
        raise click.BadParameter("It needs PyYAML. Or else use --runtime-env-json.") from None
    except msgspec.DecodeError as error:
        raise click.BadParameter(
            f"{file.name} must have lines such as `working_dir: .`. {error}"
        ) from None


def _read_secrets(_: click.Context, __: click.Parameter, names: tuple[str, ...]) -> dict[str, str]:
    for name in names:
        if "=" in name:
            raise click.BadParameter(
                "Export the variable, and give only its name: others can read a command line."
            )
        if name not in os.environ:
            raise click.BadParameter(f"There is no variable {name}. Export it first.")
    return {name: os.environ[name] for name in names}


@contextmanager
def _brief_errors() -> Iterator[None]:
    with brief_errors():
        try:
            yield
        except RequestError as error:
            raise click.ClickException(error.reason) from None
        except TypeError as error:
            raise click.ClickException(str(error)) from None


def _with_client(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that choose a cluster, and pass the command a client for it."""

    @click.option("--address", help="HOST:PORT or a URL. By default, what init('auto') finds.")
    @click.option("--headers", envvar="RAY_JOB_HEADERS", callback=_parse_object, help="As JSON.")
    @click.option("--verify", default="true", callback=_parse_verify, help="A certificate's file.")
    @click.option("--log-style", hidden=True, expose_value=False)
    @click.option("--log-color", hidden=True, expose_value=False)
    @click.option("--verbose", "-v", count=True, hidden=True, expose_value=False)
    @wraps(command)
    def run(address: str | None, headers: Any, verify: str | bool, **options: Any) -> None:
        with _brief_errors():
            command(JobSubmissionClient(address, headers=headers, verify=verify), **options)

    return run


@click.group()
def job() -> None:
    """Submit commands to a cluster, and follow them."""


@job.command(context_settings={"allow_interspersed_args": False})
@click.option("--submission-id", "--job-id", help="By default, a new one.")
@click.option("--working-dir", help="Ship this directory, archive or URI, and run in it.")
@click.option("--runtime-env", "env_file", type=click.File("rb"), callback=_read_env, help="YAML.")
@click.option("--runtime-env-json", callback=_parse_object, help="The same, as JSON.")
@click.option("--metadata-json", "metadata", callback=_parse_object, help="Texts to keep with it.")
@click.option("--entrypoint-num-cpus", type=float, help="Booked for the command itself.")
@click.option("--entrypoint-num-gpus", type=float, help="Likewise.")
@click.option("--entrypoint-memory", type=int, help="Likewise, in bytes.")
@click.option("--entrypoint-resources", callback=_parse_object, help="Likewise, as JSON.")
@click.option("--entrypoint-label-selector", callback=_parse_object, help="Its node, as JSON.")
@click.option("--max-retries", type=int, default=0, help="Further attempts after a failure.")
@click.option("--retry-delay", type=float, default=1.0, help="Seconds before the first of them.")
@click.option(
    "--secret",
    "secrets",
    metavar="NAME",
    multiple=True,
    callback=_read_secrets,
    help="Pass on this variable without showing it.",
)
@click.option("--no-wait", is_flag=True, help="Return once it is queued.")
@click.argument("entrypoint", nargs=-1, required=True, type=click.UNPROCESSED)
@_with_client
def submit(
    client: JobSubmissionClient,
    entrypoint: tuple[str, ...],
    working_dir: str | None,
    env_file: dict[str, Any] | None,
    runtime_env_json: dict[str, Any] | None,
    no_wait: bool,
    **options: Any,
) -> None:
    """Run ENTRYPOINT on the cluster, print its output, and exit with its status.

    A single argument is shell text, as in 'python a.py && python b.py'.
    """
    if env_file is not None and runtime_env_json is not None:
        raise click.UsageError("Give only one of --runtime-env and --runtime-env-json.")
    env = env_file or runtime_env_json or {}
    if working_dir is not None:
        env["working_dir"] = working_dir
    command = entrypoint[0] if len(entrypoint) == 1 else shlex.join(entrypoint)
    id = client.submit_job(entrypoint=command, runtime_env=env, **options)
    click.echo(f"Job '{id}' submitted successfully")
    if no_wait:
        return
    try:
        ends_a_line = _follow(client, id)
    except KeyboardInterrupt:
        click.echo(f"\nThe job goes on. End it with `localray job stop {id}`.", err=True)
        sys.exit(_INTERRUPTED)
    details = client.get_job_info(id)
    click.echo("\n" * (not ends_a_line) + _headline(id, details))
    if details.status is not JobStatus.SUCCEEDED:
        code = details.driver_exit_code or 1
        sys.exit(code if code > 0 else _SIGNALLED - code)


@job.command()
@click.argument("job_id")
@asking.format_option
@_with_client
def status(client: JobSubmissionClient, job_id: str, format: str) -> None:
    """Say how a job is doing, and why."""
    details = client.get_job_info(job_id)
    message = f"\nStatus message: {details.message}" if details.message else ""
    asking.show(format, json.loads(details.json()), lambda: _headline(job_id, details) + message)


@job.command()
@click.argument("job_id")
@click.option("-f", "--follow", is_flag=True, help="Go on until the job has ended.")
@_with_client
def logs(client: JobSubmissionClient, job_id: str, follow: bool) -> None:
    """Print a job's output."""
    if follow:
        _follow(client, job_id)
    else:
        click.echo(client.get_job_logs(job_id), nl=False)


@job.command()
@click.argument("job_id")
@click.option("--no-wait", is_flag=True, help="Return before its processes have ended.")
@_with_client
def stop(client: JobSubmissionClient, job_id: str, no_wait: bool) -> None:
    """End a job with all its processes, or take it out of the queue."""
    client.stop_job(job_id)
    details = client.get_job_info(job_id)
    while not (no_wait or details.status.is_terminal()):
        time.sleep(0.05)
        details = client.get_job_info(job_id)
    has_ended = details.status.is_terminal()
    click.echo(_headline(job_id, details) if has_ended else f"Job '{job_id}' is stopping")


@job.command()
@click.argument("job_id")
@_with_client
def delete(client: JobSubmissionClient, job_id: str) -> None:
    """Remove a job that has ended from the history, with its log."""
    client.delete_job(job_id)
    click.echo(f"Job '{job_id}' deleted successfully")


@job.command("list")
@asking.format_option
@_with_client
def list_jobs(client: JobSubmissionClient, format: str) -> None:
    """List the submitted jobs, and the drivers that joined by themselves."""
    jobs = client.list_jobs()
    asking.show(
        format,
        msgspec.to_builtins(jobs),
        lambda: asking.table(list(map(_row, jobs))) if jobs else "There are no jobs.",
    )


@job.command()
def key() -> None:
    """Print the key of the REST API, for Ray's client or curl."""
    click.echo(keys.key_of(_token()))


@job.command()
def certificate() -> None:
    """Print the certificate by which other clients can verify the REST API over TLS."""
    from localray.transport import certificates

    click.echo(certificates.authority(_token()).rstrip())


def _token() -> bytes:
    with brief_errors():
        for token in keys.known_tokens():
            return token
    raise click.ClickException("There is no token here. Run this on the head, once it is started.")


def _follow(client: JobSubmissionClient, id: str) -> bool:
    """Print the log until the job has ended. Returns whether its last line is complete."""
    last = "\n"
    for last in filter(None, client._channel.read_log(id, follow=True)):
        click.echo(last, nl=False)
    return last.endswith("\n")


def _headline(id: str, details: JobDetails) -> str:
    if ending := _ENDINGS.get(details.status):
        code = details.driver_exit_code
        return f"Job '{id}' {ending}" + (f" with exit code {code}" if code else "")
    return f"Status for job '{id}': {details.status}"


def _row(details: JobDetails) -> dict[str, object]:
    def moment(at: int | None) -> str | None:
        return f"{datetime.fromtimestamp(at / 1000):%Y-%m-%d %H:%M:%S}" if at else None

    command = text.harmless(details.entrypoint)
    return {
        "submission_id": details.submission_id,
        "job_id": details.job_id,
        "status": details.status,
        "submitted": moment(details.start_time),
        "ended": moment(details.end_time),
        "entrypoint": command[:_ENTRYPOINT_SHOWN] + "..." * (len(command) > _ENTRYPOINT_SHOWN),
    }
