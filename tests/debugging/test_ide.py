"""An IDE's debugger follows a program into its workers. The IDE here speaks DAP to debugpy."""

import json
import queue
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress

from tests.support import PATIENCE, wait_until

PROGRAM = """\
import localray as ray

@ray.remote
def double(x):
    return 2 * x

ray.init(num_cpus=1)
open("result", "w").write(str(ray.get(double.remote(21))))
"""


class Session:
    """With one process. What it sends goes into the queue that all sessions share."""

    def __init__(self, port, inbox):
        self.socket = socket.create_connection(("127.0.0.1", port))
        self._sent = 0
        threading.Thread(target=self._read, args=(inbox,), daemon=True).start()

    def send(self, command, **arguments):
        self._sent += 1
        request = {"seq": self._sent, "type": "request", "command": command}
        body = json.dumps({**request, "arguments": arguments}).encode()
        self.socket.sendall(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))

    def close(self):
        self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()

    def _read(self, inbox):
        with self.socket.makefile("rb") as stream, suppress(ConnectionResetError):
            while header := stream.readline():
                stream.readline()
                inbox.put((self, json.loads(stream.read(int(header.split()[1])))))


def test_debugpy_stops_at_a_breakpoint_in_a_task(tmp_path, monkeypatch):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    monkeypatch.setenv("DEBUGPY_ADAPTER_ENDPOINTS", str(endpoints := tmp_path / "endpoints"))
    command = [sys.executable, "-m", "debugpy", "--listen", "127.0.0.1:0", "--wait-for-client"]
    inbox, stopped_in = queue.SimpleQueue(), []

    with ExitStack() as stack:
        driver = stack.enter_context(subprocess.Popen([*command, program], cwd=tmp_path))
        stack.callback(driver.kill)
        text = wait_until(lambda: endpoints.exists() and endpoints.read_text(), "debugpy listens")
        port = json.loads(text)["client"]["port"]

        def attach(**settings):
            session = Session(port, inbox)
            stack.callback(session.close)
            session.send("initialize", adapterID="test", pathFormat="path")
            session.send("attach", **settings)
            return session

        first = attach(subProcess=True)
        while True:
            session, message = inbox.get(timeout=2 * PATIENCE)
            body = message.get("body")
            match message.get("event") or message["command"]:
                case "debugpyAttach":
                    attach(**body)
                case "initialized":
                    source = {"path": str(program)}
                    session.send("setBreakpoints", source=source, breakpoints=[{"line": 5}])
                    session.send("configurationDone")
                case "stopped":
                    session.send("stackTrace", threadId=(thread := body["threadId"]))
                case "stackTrace":
                    stopped_in.append((body["stackFrames"][0]["name"], session is first))
                    session.send("continue", threadId=thread)
                case "terminated" if session is first:
                    break

    assert stopped_in == [("double", False)]
    assert (tmp_path / "result").read_text() == "42"
