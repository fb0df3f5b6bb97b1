"""Nobody without the token is served, and nobody without it disturbs those who have it."""

import os
import socket
import stat
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

import localray as ray
from localray.exceptions import AuthenticationError
from localray.protocol import wire
from localray.protocol.handshake import Handshake, Target
from localray.transport import certificates, discovery, tcp, tokens
from localray.transport.tls_socket import TlsSocket
from tests.hosts.support import Counter, call, noise, on
from tests.support import PATIENCE

CONTROL = Target(b"", b"control")


def hear_out(sock):
    """All that the peer says until it hangs up."""
    sock.settimeout(PATIENCE)
    heard = b""
    try:
        while data := sock.recv(4096):
            heard += data
    except ConnectionResetError:
        pass
    return heard


def shake_hands(sock, token):
    """Returns what we said, and what we heard."""
    handshake, said, heard = Handshake(token, CONTROL), b"", b""
    while handshake.wanted:
        heard += (data := sock.recv(handshake.wanted))
        handshake.feed(data)
        sock.sendall(handshake.outgoing)
        said, handshake.outgoing = said + handshake.outgoing, b""
    return said, heard


def test_strangers_are_refused_at_every_port_while_work_goes_on(lab):
    _, other = lab.cluster("head", "other")
    ray.init()
    counter, token = Counter.options(**on(other)).remote(), tokens.load()
    identity = certificates.member(token)
    nodes = [(node["NodeManagerAddress"], node["NodeManagerPort"]) for node in ray.nodes()]
    greeting = len(Handshake(token).outgoing)

    with ExitStack() as stack:
        stalled = []
        for count, address in enumerate([discovery.parse(lab.address), *nodes], start=1):

            def connect(address=address):
                return stack.enter_context(socket.create_connection(address))

            said, heard = shake_hands(insider := connect(), token)
            assert token not in said + heard
            insider = stack.enter_context(TlsSocket(insider, identity, CONTROL, is_caller=True))
            insider.sendall(wire.OPENING + b"\xff\xff\xff\xff" + bytes(100))
            assert hear_out(insider) in (b"", wire.OPENING)  # An oversized frame.

            (replayer := connect()).sendall(said)
            assert hear_out(replayer)[greeting:] == b"-"
            with pytest.raises(AuthenticationError):
                shake_hands(connect(), b"x" * 64)
            for garbage in (b"GET / HTTP/1.1\r\n\r\n", wire.OPENING + os.urandom(4096)):
                (vandal := connect()).sendall(garbage)
                assert len(hear_out(vandal)) <= greeting + 1
            stalled += [connect() for _ in range(tcp.MOST_STRANGERS + 10 if count == 1 else 3)]
            assert ray.get(counter.add.remote()) == count

        assert ray.get(call.options(**on(other)).remote(abs, -1)) == 1
        assert all(len(hear_out(sock)) == greeting for sock in stalled)
    assert all(node["Alive"] for node in ray.nodes())


def test_a_missing_or_wrong_token_is_named_with_the_remedy(lab, monkeypatch):
    head, laptop = lab.host("head"), lab.host("laptop")
    steps, token = head.start(), tokens.load()
    assert f"localray start --address {lab.address}" in steps
    assert f"< {tokens.path()}" in steps
    laptop.enter()
    monkeypatch.setenv(tokens.FILE_VARIABLE, str(own := laptop.temp / "token"))

    with pytest.raises(AuthenticationError, match=f"has none. Copy the head's token to {own}"):
        ray.init(lab.address)
    own.write_text("x" * 64)
    with pytest.raises(AuthenticationError, match="chmod 600"):
        ray.init(lab.address)
    own.chmod(0o600)
    assert "refused" in laptop.run(*laptop.start_command(), status=1)
    assert laptop.is_clean()
    monkeypatch.setenv(tokens.VARIABLE, "short")
    with pytest.raises(AuthenticationError, match="from 16 to"):
        ray.init(lab.address)

    monkeypatch.delenv(tokens.VARIABLE)
    own.write_bytes(b"\xef\xbb\xbf" + token + b"\r\n")
    ray.init(lab.address)
    assert ray.get(call.remote(abs, -1)) == 1


def test_the_token_shows_in_no_output_command_line_or_log(lab):
    hosts = lab.host("head"), lab.host("other")
    shown = [host.start(f"--temp-dir={host.temp}/kept") for host in hosts]
    hosts[0].enter()
    ray.init()
    ray.get(call.options(**on(hosts[1])).remote(print, "hello"))
    shown += [" ".join(p.cmdline()) for host in hosts for p in host.processes()]
    token = tokens.load()

    assert token.decode() not in "".join(shown)
    files = [path for path in (Path(tokens.path()), *lab.root.rglob("*")) if path.is_file()]
    holders = [path for path in files if token in path.read_bytes()]
    assert {path.name for path in holders} == {"token", "access"}
    assert {stat.S_IMODE(path.stat().st_mode) for path in holders} == {0o600}


def test_a_private_runtime_opens_no_tcp_socket_and_needs_no_token(runtime):
    ray.get(call.remote(noise, 1))

    for process in psutil.Process().children(recursive=True):
        assert not process.net_connections("inet")
    assert not os.path.exists(tokens.path())


@pytest.mark.skipif(os.getuid() != 0, reason="needs a second user")
def test_another_user_of_the_host_can_open_no_socket_file_or_memory(lab, leak_check):
    (head,) = lab.cluster("head")
    ray.init()
    kept = ray.put(noise(1))
    for directory in (leak_check.temp, lab.root, head.temp):
        directory.chmod(0o755)
    paths = [str(path) for path in head.temp.glob("localray-*/*")] + [tokens.path()]
    paths += [f"/proc/{process.pid}/fd/0" for process in head.processes()]
    script = """
import os, socket, sys
os.setuid(65534)
for path in sys.argv[1:]:
    for attempt in (open, socket.socket(socket.AF_UNIX).connect):
        try:
            attempt(path)
        except PermissionError:
            continue
        print(path)
"""

    assert any(path.endswith("/arena") for path in paths)
    assert subprocess.check_output([sys.executable, "-c", script, *paths]) == b""
    assert "localray" not in head.shell("ls /dev/shm") or not head.prefix
    del kept
