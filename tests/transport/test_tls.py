"""The two ends of TLS, joined in memory or by a pair of sockets."""

import itertools
import os
import select
import signal
import socket
import ssl
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial

import pytest

from localray.core import atomic
from localray.core.clock import now
from localray.core.system import READABLE
from localray.protocol import wire
from localray.protocol.handshake import Target
from localray.protocol.messages import Notice
from localray.store import streams
from localray.transport import certificates, sockets, tls
from localray.transport.blocking import BlockingConnection
from localray.transport.keeping_gil import GilKeepingIO
from localray.transport.reactor import Reactor
from localray.transport.tls import Session, TlsError
from localray.transport.tls_connection import TlsConnection
from localray.transport.tls_socket import TlsSocket
from tests.support import PATIENCE

OURS, THEIRS = certificates.member(b"a" * 32), certificates.member(b"b" * 32)
TARGET = Target(bytes(28), b"w0123456789abcdef")
LARGE = os.urandom(3 * tls.PIECE + 17)


def sessions(caller=OURS, listener=OURS, target=TARGET):
    return Session(caller, target, is_caller=True), Session(listener, TARGET, is_caller=False)


def shake_hands(caller, listener):
    for end, other in [(caller, listener), (listener, caller)] * 2:
        said, end.answer = end.answer, b""
        assert other.decrypt(said) == b""
    return caller, listener


@pytest.mark.parametrize("step", [1, 1000, tls.RECORD + 1])
def test_text_arrives_however_the_bytes_are_split(step):
    caller, listener = shake_hands(*sessions())
    text = LARGE[: 100 * step]
    data = caller.encrypt(text)

    parts = [listener.decrypt(data[at : at + step]) for at in range(0, len(data), step)]

    assert b"".join(parts) == text and text[:16] not in data


def test_no_changed_byte_gets_through_and_the_records_before_it_do():
    for position in range(len(b"second") + 22):
        caller, listener = shake_hands(*sessions())
        first, second = caller.encrypt(b"first"), bytearray(caller.encrypt(b"second"))
        second[position] ^= 1

        assert listener.decrypt(first + second + caller.encrypt(LARGE[:300])) == b"first"
        assert isinstance(listener.failure, TlsError)
        caller.decrypt(listener.answer)
        assert isinstance(caller.failure, TlsError)


@pytest.mark.parametrize("order", [(0, 0), (1, 0)], ids=["repeated", "swapped"])
def test_records_cannot_be_rearranged(order):
    caller, listener = shake_hands(*sessions())
    records = caller.encrypt(b"0"), caller.encrypt(b"1")
    assert listener.decrypt(b"".join(records[index] for index in order)) in (b"", b"0")
    assert listener.failure


@pytest.mark.parametrize(
    "difference, text",
    [
        ({"caller": THEIRS}, "another token"),
        ({"listener": THEIRS}, "another token"),
        ({"target": TARGET._replace(name=b"w0")}, "another process"),
        ({"target": TARGET._replace(node=b"x" * 28)}, "another process"),
    ],
)
def test_only_the_holder_of_the_token_who_was_asked_for_answers(difference, text):
    caller, listener = shake_hands(*sessions(**difference))
    assert not listener.is_established and listener.failure
    assert text in f"{caller.failure} {listener.failure}"


@pytest.mark.parametrize("fault", ["no certificate", "another certificate", "TLS 1.2"])
def test_a_caller_that_checks_nothing_is_refused_too(fault):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if fault != "no certificate":
        tls.load_identity(context, THEIRS if fault == "another certificate" else OURS)
    if fault == "TLS 1.2":
        context.maximum_version = ssl.TLSVersion.TLSv1_2
    heard, said = ssl.MemoryBIO(), ssl.MemoryBIO()
    caller, listener = context.wrap_bio(heard, said), sessions()[1]

    for _ in range(3):
        with suppress(ssl.SSLError):
            caller.write(TARGET.pack())
        listener.decrypt(said.read())
        heard.write(listener.answer)
        listener.answer = b""

    assert listener.failure and not listener.is_established


# Sockets


def tcp_pair():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ends = socket.create_connection(listener.getsockname()), listener.accept()[0]
    for end in ends:
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        end.settimeout(PATIENCE)
    return [TlsSocket(end, OURS, TARGET, is_caller=end is ends[0]) for end in ends]


@pytest.fixture
def ends():
    near, far = tcp_pair()
    with near, far, ThreadPoolExecutor(1) as pool:
        near.sendall(b"ping")  # Neither waits for the handshake.
        far.sendall(b"pong")
        heard = pool.submit(far.recv, 4)
        assert (near.recv(4), heard.result()) == (b"pong", b"ping")
        yield near, far


def test_threads_may_read_and_write_in_both_directions_at_once(ends):
    copies = [bytearray(len(LARGE) * 8) for _ in ends]
    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(streams.send, end, LARGE * 8) for end in ends]
        jobs += map(pool.submit, [streams.receive] * 2, ends, map(memoryview, copies))
        for job in jobs:
            job.result()
    assert copies == [LARGE * 8] * 2


def test_a_send_that_would_block_can_be_repeated_and_a_poll_misses_nothing(ends):
    (near, far), rest, heard = ends, memoryview(LARGE * 8), bytearray()
    near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**16)
    for end in ends:
        end.setblocking(False)

    while len(heard) < len(LARGE) * 8:
        with suppress(BlockingIOError):
            while rest:
                rest = rest[near.send(rest) :]
        assert select.select([far], [], [], PATIENCE)[0]
        with suppress(BlockingIOError):
            heard += far.recv(wire.READ_SIZE)
        assert not far.has_unread()

    assert heard == LARGE * 8


def test_small_reads_and_peeks_keep_the_rest_in_sight(ends):
    near, far = ends
    poll = sockets.read_poller(far)
    near.sendall(b"ab")
    near.sendall(b"cdef")

    assert far.recv(3, socket.MSG_WAITALL | socket.MSG_PEEK) == far.recv(3) == b"abc"
    assert poll(0) and far.recv(9) == b"def" and not poll(0)
    with pytest.raises(NotImplementedError, match="bypass"):
        near.sendmsg([b"plain"])


def test_a_socket_gives_its_good_text_and_then_fails_at_both_ends(ends):
    near, far = ends
    near.sendall(b"good")
    os.write(near.fileno(), b"\x17\x03\x03\x00\x20" + bytes(32))

    assert far.recv(9) == b"good"
    for attempt in (lambda: far.recv(9), lambda: far.sendall(b"x"), lambda: near.recv(9)):
        with pytest.raises(TlsError, match="changed on the way"):
            attempt()


# Connections


class Rig:
    """A connection, whose reactor the test drives, and the worker's end of it."""

    def __init__(self):
        near, far = tcp_pair()
        self.reactor, self.heard = Reactor(), []
        self.near = TlsConnection(self.reactor, near, PATIENCE, self.heard.append)
        self.far, self.far_heard = BlockingConnection(far), []
        far.setblocking(False)

    def pump_until(self, condition):
        deadline = now() + PATIENCE
        while not condition():
            assert now() < deadline, self.near.error
            self.reactor.run_calls()
            self.near._flush()
            self.near.drain()
            self.far_heard += self.far.read() or ()

    def exchange(self, text):
        """One message each way."""
        self.near.send(Notice(text))
        self.pump_until(lambda: Notice(text) in self.far_heard)
        self.far.send([Notice(text)])
        self.pump_until(lambda: Notice(text) in self.heard)

    def await_arrival(self):
        assert select.select([self.near], [], [], PATIENCE)[0]

    def close(self):
        self.reactor.close()
        self.far.socket.close()


@pytest.fixture
def rig():
    with closing(Rig()) as rig:
        yield rig


def test_what_is_sent_during_the_handshake_waits_without_spinning(rig):
    rig.near.send_now([Notice("early")], None)
    rig.reactor.run_calls()

    assert rig.reactor._poller.poll(0, 9) in ([], [(rig.reactor._wake_reader.fileno(), READABLE)])
    rig.exchange("late")
    assert rig.far_heard == [Notice("early"), Notice("late")]


@pytest.mark.parametrize("keeps_gil", [False, True])
def test_large_messages_pass_with_either_kind_of_io(rig, keeps_gil):
    rig.reactor.keeping_gil = GilKeepingIO() if keeps_gil else None
    notices = [Notice(LARGE.hex() * 4), Notice("small"), Notice("x" * tls.RECORD)]
    for notice in notices:
        rig.near.send(notice)
        rig.near._flush()

    rig.pump_until(lambda: len(rig.far_heard) == 3)

    assert rig.far_heard == notices and not rig.near._unsent


def test_the_last_words_of_a_dead_peer_are_read_even_after_a_write_has_failed(rig):
    rig.exchange("hello")
    rig.far.send([Notice("last")])
    rig.far.socket.close()

    while not rig.near.error:
        rig.near.send_now([Notice("too late")], None)
    rig.near.hang_up()

    assert rig.heard[-1] == Notice("last") and not rig.near.was_cut()


@pytest.mark.parametrize("peeks", [False, True])
def test_a_changed_record_cuts_a_connection(rig, peeks):
    rig.exchange("hello")
    os.write(rig.far.socket.fileno(), b"\x17\x03\x03\x00\x20" + bytes(32))
    rig.await_arrival()

    assert not peeks or rig.near.peek(may_sleep=True)[0] is None
    rig.pump_until(lambda: rig.near.closed)

    assert rig.near.was_cut() and "changed on the way" in str(rig.near.error)
    assert rig.heard == [Notice("hello")]


@pytest.mark.parametrize("texts", [["one"], ["one", "two"], ["x" * 20_000], ["x" * 100_000]])
def test_what_is_peeked_at_and_left_is_still_delivered_once(rig, texts):
    rig.exchange("hello")
    for text in texts:
        rig.far.send([Notice(text)])
    rig.await_arrival()

    rig.near.peek(may_sleep=True)
    assert rig.near.peek(may_sleep=True)[0] is None
    rig.exchange("bye")

    assert [notice.text for notice in rig.heard] == ["hello", *texts, "bye"]


def check_interrupted_calls(rig, attempts):
    """Each attempt runs a function, which it may interrupt."""
    rig.exchange("hello")
    noted, replies = [], []

    def quick_call(call):
        rig.near.send_now([call], (noted.append, (call,)))
        reply, consume = rig.near.peek(may_sleep=True)
        assert reply
        atomic.run_all(consume, partial(rig.heard.append, reply))

    for number, attempt in enumerate(attempts):
        replies.append(Notice(f"reply {number}"))
        rig.far.send(replies[-1:])
        rig.await_arrival()
        attempt(partial(quick_call, Notice(f"call {number}")))
        rig.reactor.run_calls()
        rig.pump_until(lambda: rig.near.closed or rig.heard[-1] == replies[-1])
    rig.exchange("bye")

    assert rig.heard[1:-1] == replies and rig.far_heard[1:-1] == noted
    return len(replies), len(noted)


def test_an_interrupt_at_any_call_or_return_loses_and_repeats_nothing(rig):
    has_finished = []

    def attempt(step, function):
        events = itertools.count()

        def interrupt(frame, event, _):
            if next(events) == step:
                raise KeyboardInterrupt

        previous = sys.getprofile()
        try:
            with suppress(KeyboardInterrupt):
                sys.setprofile(interrupt)
                function()
                sys.setprofile(previous)
                has_finished.append(step)
        finally:
            sys.setprofile(previous)

    steps = itertools.takewhile(lambda _: not has_finished, itertools.count())
    tried, sent = check_interrupted_calls(rig, (partial(attempt, step) for step in steps))
    assert tried > sent > 50


def test_signals_that_strike_inside_openssl_lose_and_repeat_nothing(rig):
    def attempt(delay, function):
        with suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, delay)
            function()
            for _ in range(1000):
                time.sleep(0.01)

    delays = (1e-6 + 1e-7 * (step % 500) for step in range(2000))
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    timer = signal.setitimer(signal.ITIMER_REAL, 0)  # That of pytest-timeout.
    try:
        check_interrupted_calls(rig, (partial(attempt, delay) for delay in delays))
    finally:
        signal.signal(signal.SIGALRM, previous)
        signal.setitimer(signal.ITIMER_REAL, *timer)
