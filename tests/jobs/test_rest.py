"""The REST API of `start --head`, with its key."""

import io
import json
import os
import re
import socket
import ssl
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import psutil
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from localray.exceptions import AuthenticationError
from localray.job_submission import JobStatus, JobSubmissionClient, keys
from localray.transport import tokens
from tests import commands, leaks
from tests.cli.test_cli import START, localray
from tests.environments import write
from tests.jobs.support import (
    finished,
    job_server,
    key_header,
    relay,
    request,
    run,
    started_head,
    until_exists,
)


def zipped(files):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return packed.getvalue()


def listening(leak_check):
    processes = leaks.marked_processes(leak_check.mark)
    found = (each for process in processes for each in process.net_connections())
    return {tuple(each.laddr) for each in found if each.status == psutil.CONN_LISTEN}


def test_only_a_program_with_the_key_is_admitted(leak_check):
    with started_head("--dashboard-host=0.0.0.0") as head:
        assert {ip for ip, _ in listening(leak_check)} == {"127.0.0.1"}
        assert not job_server(head.address), "the first connection starts it"
        key, job = key_header(), json.dumps({"entrypoint": "true"})
        assert tokens.load().decode() not in head.output + key["Authorization"]

        for headers, status in [
            ({}, 401),
            ({"Authorization": "Bearer é"}, 403),
            ({"Authorization": f"Bearer {tokens.load().decode()}"}, 403),
            (key | {"Origin": "http://127.0.0.1"}, 403),
            (key | {"Sec-Fetch-Site": "none"}, 403),
            (key | {"Host": "rebound.example"}, 403),
        ]:
            assert request(head.url, "POST", "/api/jobs/", job, headers)[0] == status
            assert request(head.url, "GET", "/api/version", None, headers)[0] == status
        with pytest.raises(InvalidStatus, match="401"):
            connect(f"ws{head.url[4:]}/api/jobs/any/logs/tail", proxy=None)

        assert request(head.url, "GET", "/api/jobs/", None, key) == (200, "[]")


def test_the_routes_are_those_of_ray(tmp_path):
    with started_head() as head:
        key = key_header()

        def call(method, path, body=None, status=200, headers=()):
            body = json.dumps(body) if isinstance(body, dict) else body
            answer = request(head.url, method, f"/api/{path}", body, key | dict(headers))
            assert answer[0] == status, answer
            return json.loads(answer[1]) if status == 200 else answer[1]

        assert call("GET", "version").items() >= {"version": "4", "ray_version": "2.61.0"}.items()
        package = "packages/gcs/_ray_pkg_1.zip"
        call("GET", package, status=404)
        call("PUT", package, zipped({"note": "shipped\n", "noise": os.urandom(3 * 2**20)}))
        call("GET", package)
        submission = {
            "entrypoint": f"cat note; {until_exists(tmp_path / 'go')}; echo last",
            "submission_id": "one",
            "runtime_env": {"working_dir": "gcs://_ray_pkg_1.zip"},
        }
        assert call("POST", "jobs/", submission) == {"job_id": "one", "submission_id": "one"}
        tail = f"ws{head.url[4:]}/api/jobs/one/logs/tail"
        with connect(tail, additional_headers=key, proxy=None) as log:
            assert log.recv() == "shipped\n"
            assert log.ping().wait(30)
            (tmp_path / "go").touch()
            assert list(log) == ["last\n"] and log.close_code == 1000
        assert call("GET", "jobs/one/logs") == {"logs": "shipped\nlast\n"}
        assert call("GET", "jobs/one")["status"] == "SUCCEEDED"
        assert call("POST", "jobs/one/stop") == {"stopped": False}
        assert call("DELETE", "jobs/one") == {"deleted": True}

        for path in ("jobs/one", "jobs/one/logs", "jobs/one/logs/tail", "serve/applications/"):
            call("GET", path, status=404)
        assert "truncated" in call("POST", "jobs/", "{", 400)
        assert "`entrypoint`" in call("POST", "jobs/", {}, 400)
        assert "unknown field" in call("POST", "jobs/", {"entrypoint": "a", "cpus": 1}, 400)
        local = {"entrypoint": "true", "runtime_env": {"working_dir": str(tmp_path)}}
        assert "cannot read a client's" in call("POST", "jobs/", local, 400)
        call("POST", "jobs/", iter([b"{}"]), 411)

        bad = "packages/gcs/bad.zip"
        assert "leads outside" in call("PUT", bad, zipped({"../escaped": ""}), 400)
        assert "not a zip" in call("PUT", bad, b"", 400)
        bomb = zipped({"zeros": "0"})
        size = bomb.rindex(b"PK\x01\x02") + 24  # The field that says how large it unpacks.
        bomb = bomb[:size] + (2**30).to_bytes(4, "little") + bomb[size + 4 :]
        assert "zeros (1 GiB)" in call("PUT", bad, bomb, 400)
        # No body follows these headers, so the refusals cannot have waited for one.
        assert "limit is 512 MiB" in call("PUT", bad, None, 413, {"Content-Length": 2**30})
        assert "limit is 1 MiB" in call("POST", "jobs/", None, 413, {"Content-Length": 2**30})
        call("GET", bad, status=404)


def test_submitting_and_following_survive_dropped_connections(tmp_path):
    seen = set()

    def drops_each_once(sent):
        is_new = keys.CHALLENGE.encode() not in sent and b"/api/version" not in sent
        is_new &= sent not in seen
        seen.add(sent)
        return is_new

    project = write(tmp_path / "project", {"data": "x" * 3 * 2**20})
    with started_head() as head, relay(head.url, drops_each_once) as url:
        client = JobSubmissionClient(url)

        job, log = run(
            client, "wc -c <data; sleep 0.1; echo end", runtime_env={"working_dir": project}
        )

        assert log.split() == [str(3 * 2**20), "end"]
        assert JobSubmissionClient(head.url).list_jobs() == [job]
    assert not any(tokens.load() in sent for sent in seen)


def test_the_client_gives_its_key_to_no_stranger():
    tokens.load_or_create()
    received = []

    class Stranger(BaseHTTPRequestHandler):
        def do_GET(self):
            received.append(self.headers.get("Authorization"))
            self.send_response_only(401)
            if len(received) > 1:
                self.send_header(keys.PROOF, "guessed")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Stranger) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        for complaint in ("is not localray's Jobs API", "asks for a key"):
            (thread := threading.Thread(target=server.handle_request)).start()
            with pytest.raises(AuthenticationError, match=complaint):
                JobSubmissionClient(url)
            thread.join()

    assert received == [None, None]


def test_beyond_loopback_it_speaks_only_tls(monkeypatch, tmp_path, leak_check):
    with started_head("--jobs-tls-address=127.0.0.1:0", "--include-dashboard=false") as head:
        url, key = head.tls_url, key_header()
        assert "http://" not in head.output and len(listening(leak_check)) == 3
        (certificate := tmp_path / "ca.pem").write_text(commands.run("job", "certificate"))

        assert run(JobSubmissionClient(url), "echo safe")[1] == "safe\n"

        context = ssl.create_default_context(cafile=certificate)
        assert request(url, "GET", "/api/jobs/", None, key, context)[0] == 200
        assert request(url, "GET", "/api/jobs/", None, {}, context)[0] == 401
        with pytest.raises(OSError):
            request(url, "GET", "/api/version", None, key)

        with monkeypatch.context() as elsewhere:  # A machine that has no token.
            elsewhere.setattr(keys, "known_tokens", list)
            with pytest.raises(AuthenticationError, match="job certificate"):
                JobSubmissionClient(url, headers=key)
            elsewhere.setenv("RAY_AUTH_TOKEN", key["Authorization"].split()[1])
            (job,) = JobSubmissionClient(url, verify=str(certificate)).list_jobs()
        assert job.status == JobStatus.SUCCEEDED


def test_a_taken_port_is_a_notice_and_jobs_work_without_it():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "in use" in localray(*START, f"--jobs-tls-address=127.0.0.1:{port}", status=2)
        with started_head(f"--dashboard-port={port}") as head:
            assert f"not served on port {port}" in head.output
            assert run(JobSubmissionClient(head.address), "echo ok")[1] == "ok\n"


def test_the_dashboard_shares_the_port():
    with started_head("--include-dashboard") as head:
        url, page = re.search(r"dashboard is at (http://[^/]+)(\S+)", head.output).groups()
        assert url == head.url and request(url, "GET", page)[0] == 200
        assert request(url, "GET", "/api/jobs/")[0] == 401
        client = JobSubmissionClient(url)
        assert finished(client, client.submit_job(entrypoint="echo shared"))[1] == "shared\n"
