import re

from tests.hosts.lab import need_namespaces
from tests.test_benchmarks import parse_table, run_benchmarks


def test_the_workloads_across_hosts_run_when_they_are_named():
    need_namespaces()
    options = "--engines", "localray", "--rounds", "1", "--scale", "0.001"

    run = run_benchmarks(*options, "host_tls_transfer", "host_tls_actor_burst")

    assert run.returncode == 0, run.stderr
    rows = parse_table(run.stdout).values()
    figures = [row[column] for row in rows for column in ("localray", "Reference")]
    assert len(figures) == 4, figures
    assert all(re.match(r"(.*TLS.*: )?\d", figure) for figure in figures), figures
