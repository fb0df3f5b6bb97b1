"""What a client sees. Plain connections are lent to replicas, and those with TLS are relayed."""

import asyncio
import http.client
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from tests.serve.support import HOT, Client, dial, fetch, read_to_end, trusting, write_certificate
from tests.support import wait_until

GET = b"GET /plain HTTP/1.1\r\nhost: x\r\n"
POST = b"POST /plain/size HTTP/1.1\r\nhost: x\r\n"


@pytest.fixture(scope="module", params=["lent", "relayed"])
def url(request):
    directory = Path(tempfile.mkdtemp(prefix="lr", dir="/tmp"))
    options = {"max_body_bytes": 3_000_000, "max_header_bytes": 4000}
    options.update(write_certificate(directory) if request.param == "relayed" else {})
    command = [sys.executable, Path(__file__).with_name("shop.py"), json.dumps(options)]
    env = {**os.environ, "RAY_TMPDIR": str(directory)}
    pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
    with subprocess.Popen(command, env=env, text=True, **pipes) as program:
        url = program.stdout.readline().strip()
        assert url, "the program has failed"
        yield url
    shutil.rmtree(directory)


@pytest.fixture(params=[0, HOT], ids=["new", "kept"])
def client(url, request):
    with Client(url) as client:
        for _ in range(request.param):
            client.text("/plain")
        yield client


def test_a_result_becomes_a_response_by_its_type(client):
    answers = [client.ask(f"/plain/value/{name}") for name in ("none", "bytes", "text", "data")]

    assert [(each.headers["content-type"], each.body) for each in answers] == [
        ("text/plain", b""),
        ("text/plain", b"x"),
        ("text/plain; charset=utf-8", "é".encode()),
        ("application/json", b'{"a":[0,1],"f":1.5,"s":[1],"2020-01-02":1}'),
    ]


def test_one_connection_reaches_every_route(client):
    for _ in range(3):
        assert json.loads(client.text("/-/routes")) == {"/plain": "plain", "/shop": "shop"}
        assert client.text("/plain/") == "plain"
        assert client.text("/-/healthz") == "success"
        assert client.text("/plain") == "plain"
        assert client.text("/shop/greeting") == '"hello"'
        assert client.ask("/plainer").status == 404


def test_a_request_has_its_prefix_and_an_id(client):
    made, given = (client.ask("/plain/scope", headers=h) for h in ({}, {"x-request-id": "mine"}))

    assert json.loads(made.body)[:2] == ["/plain", made.headers["x-request-id"]]
    assert json.loads(given.body)[1] == given.headers["x-request-id"] == "mine"


def test_bodies_of_any_size_and_framing_arrive_whole(client):
    for size in (0, 1, 2**16, 2**16 + 1, 2_500_000):
        assert client.text("/plain/size", bytes(size)) == str(size)
    assert client.text("/plain/size", iter([bytes(100_000)] * 3)) == "300000"
    assert len(client.ask("/plain/large").body) == 20_000_000


def test_a_body_that_is_never_read_does_not_spoil_the_next_request(client):
    for size in (10, 2_000_000) * 3:
        assert client.text("/plain", bytes(size)) == "plain"


def test_pipelined_requests_are_answered_in_order(client):
    paths = ["/plain", "/shop/greeting", "/-/healthz"]
    requests = [f"GET {path} HTTP/1.1\r\nhost: x\r\n" for path in paths]

    client.sock.sendall("\r\n".join(requests).encode() + b"connection: close\r\n\r\n")

    received = read_to_end(client.sock)
    assert received.count(b" 200 OK") == 3
    assert received.index(b"plain") < received.index(b"hello") < received.index(b"success")


def test_a_client_may_wait_to_be_told_to_continue(client):
    head = POST + b"expect: 100-continue\r\ncontent-length: 2\r\n"
    client.sock.sendall(head + b"connection: close\r\n\r\n")
    assert client.sock.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"

    client.sock.sendall(b"ab")

    assert read_to_end(client.sock).endswith(b"\r\n\r\n2")


def test_an_offer_of_http2_is_ignored_and_the_body_is_kept(client):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMA"}

    for body in (b"abc", b"\r\nupgrade: h2c\r\n"):
        assert client.text("/plain/size", body, offer) == str(len(body))


@pytest.mark.parametrize(
    "body",
    [b"content-length: 2\r\n\r\nab", b"transfer-encoding: chunked\r\n\r\n2\r\nab\r\n0\r\n\r\n"],
    ids=["sized", "chunked"],
)
def test_a_body_that_another_upgrade_would_drop_is_refused(url, body):
    offer = {"Connection": "Upgrade", "Upgrade": "teleport"}
    assert fetch(url, "/plain", None, offer).body == b"plain"

    with dial(url) as sock:
        sock.sendall(POST + b"connection: upgrade\r\nupgrade: teleport\r\n" + body)
        received = read_to_end(sock)

    assert received.startswith(b"HTTP/1.1 400") and b"Upgrade header" in received


@pytest.mark.parametrize("path", ["/plain/fail", "/plain/header?text=a%0D%0Aset-cookie:b"])
def test_an_error_is_a_500_that_tells_nothing(client, path):
    answer = client.ask(path)

    assert (answer.status, answer.body) == (500, b"Internal Server Error")
    assert "set-cookie" not in answer.headers
    assert client.text("/plain") == "plain"


def test_a_generator_streams_and_its_failure_breaks_the_stream(client):
    assert client.text("/plain/count") == "0 1 2 "
    with pytest.raises((http.client.IncompleteRead, OSError)):
        client.ask("/plain/break")


@pytest.mark.parametrize("path", ["/plain/hang", "/plain/endless"])
def test_a_client_that_leaves_frees_the_only_slot(url, client, path):
    client.send(path)
    if path.endswith("endless"):
        with client.response() as response:
            assert response.read(200_000) == bytes(200_000)

    client.__exit__()

    assert fetch(url, "/plain").body == b"plain"


@pytest.mark.parametrize(
    ("request_", "status", "text"),
    [
        (GET + b"x: " + b"a" * 5000 + b"\r\n\r\n", 431, b"max_header_bytes"),
        (b"GET /plain/" + b"a" * 5000, 431, b"max_header_bytes"),
        (POST + b"content-length: 3000001\r\n\r\n", 413, b"max_body_bytes"),
        (GET + b"content-length: x\r\n\r\n", 400, b"Invalid"),
        (b"\x00\xff nonsense", 400, b"Invalid"),
    ],
    ids=["headers", "unfinished", "body", "length", "garbage"],
)
def test_a_request_past_a_limit_is_refused_without_being_awaited(client, request_, status, text):
    client.sock.sendall(request_)

    received = read_to_end(client.sock)

    assert received.startswith(b"HTTP/1.1 %d" % status) and text in received


def test_a_refusal_is_sent_while_the_last_answered_handler_still_winds_down(client):
    client.text("/shop/linger")
    client.sock.sendall(b"\x00\xff nonsense")

    assert read_to_end(client.sock).startswith(b"HTTP/1.1 400")


def test_a_chunked_body_is_refused_once_it_passes_the_limit(url):
    with dial(url) as sock:
        sock.sendall(POST + b"transfer-encoding: chunked\r\n\r\n")
        sock.sendall(b"%x\r\n" % 4_000_000 + bytes(3_000_001))

        assert read_to_end(sock).startswith(b"HTTP/1.1 413")
    assert fetch(url, "/plain").body == b"plain"


def test_fastapi_has_its_methods_validation_middleware_and_docs(url):
    headers = {"content-type": "application/json", "x-by": "me"}
    with Client(url) as client:
        added = client.ask("/shop/items/7", b'{"name": "tea", "price": 2}', headers)
        schema = json.loads(client.text("/shop/openapi.json"))

        assert json.loads(added.body) == {"name": "tea 7 me", "price": 4}
        assert added.headers["x-stamp"] == "yes"
        assert client.ask("/shop/items/x", b"{}", headers).status == 422
        assert "/shop/openapi.json" in client.text("/shop/docs")
        assert "self" not in json.dumps(schema) and "/extra/notes" in schema["paths"]
        client.text("/shop/extra/notes?text=milk")
        wait_until(lambda: "milk" in client.text("/shop/extra/notes"), "the background task ran")
        assert client.ask("/shop/missing").status == 503


def test_events_stream_from_another_deployment(url):
    answer = fetch(url, "/shop/events?text=to+be")

    assert answer.headers["content-type"].startswith("text/event-stream")
    assert answer.body == b"data: to\n\ndata: be\n\n"


def test_websockets_talk_and_are_refused_with_a_status(url):
    options = {"proxy": None, "ssl": trusting() if url.startswith("https") else None}
    base = url.replace("http", "ws")

    # The threaded client of websockets now and then loses a handshake over TLS, with any server.
    async def talk():
        for _ in range(6):  # More than the replica has slots.
            async with connect(f"{base}/shop/talk", **options) as socket:
                for text in ("a", "b" * 200_000):
                    await socket.send(text)
                    assert await socket.recv() == text.upper()
        for path, status in [("/nowhere", 404), ("/plain", 400), ("/shop/nothing", 403)]:
            with pytest.raises(InvalidStatus, match=str(status)):
                await connect(base + path, **options)

    asyncio.run(talk())
