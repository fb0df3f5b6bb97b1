"""What macOS does differently from Linux, under emulation."""

import http.server
import os
import threading
import zipfile
from functools import partial

from tests import macos
from tests.support import run_driver


def test_objects_go_to_shared_memory_and_not_to_files(tmp_path):
    source = """
        import pathlib
        import localray as ray

        ray.init(num_cpus=1, object_store_memory=2**26, object_spilling_directory="spill")
        refs = [ray.put(bytes(size)) for size in (200_000, 200_000, 5_000_000)]
        print(ray.get([ray.remote(lambda data: len(data)).remote(ref) for ref in refs]))
        print(list(pathlib.Path("spill").glob("*/*")))
        (name,) = {line.split()[5] for line in open("/proc/self/maps") if "/dev/shm/" in line}
        assert len(name.removeprefix("/dev/shm")) <= 31
    """
    output = run_driver(tmp_path, source, env=macos.environment(tmp_path))
    assert output == ("[200000, 200000, 5000000]\n[]\n", "")


BUSY_ACTOR = """
    import os, signal, time
    import localray as ray
    from localray.client import current
    from localray.transport.unopened import BusyConnection

    @ray.remote
    class Server:
        def pid(self):
            return os.getpid()

    @ray.remote
    class Caller:
        def begin(self, server):
            # It returns whether the backlog had room.
            self.answer = server.pid.remote()
            while not (route := list(current.client.actors.watched.values())) or not (
                connection := route[0].channel()[0]
            ):
                time.sleep(0.005)
            return not isinstance(connection, BusyConnection)

        def finish(self):
            try:
                return ray.get(self.answer)
            except ray.exceptions.ActorDiedError:
                return "dead"

    ray.init(num_cpus=1)
    server, callers = Server.remote(), [Caller.remote() for _ in range(4)]
    pid = ray.get(server.pid.remote())
    os.kill(pid, signal.SIGSTOP)
    assert not all(ray.get([caller.begin.remote(server) for caller in callers]))
    os.kill(pid, signal.%s)
    print({answer == pid or answer for answer in ray.get([c.finish.remote() for c in callers])})
"""


def test_callers_wait_for_room_in_a_busy_actors_backlog(tmp_path):
    env = macos.environment(tmp_path, backlog=1)
    assert run_driver(tmp_path, BUSY_ACTOR % "SIGCONT", env=env)[0] == "{True}\n"


def test_callers_that_wait_for_room_hear_of_the_actors_death(tmp_path):
    env = macos.environment(tmp_path, backlog=1)
    assert run_driver(tmp_path, BUSY_ACTOR % "SIGKILL", env=env)[0] == "{'dead'}\n"


def test_a_task_that_its_dead_worker_never_read_is_run_elsewhere(tmp_path):
    source = """
        import os, signal
        import localray as ray

        ray.init(num_cpus=1)
        where = ray.remote(max_retries=0)(lambda: os.getpid())
        first = ray.get(where.remote())
        os.kill(first, signal.SIGSTOP)
        unread = where.remote()
        ray.wait([unread], timeout=0.1)
        os.kill(first, signal.SIGKILL)
        print(ray.get(unread) != first)
    """
    assert run_driver(tmp_path, source, env=macos.environment(tmp_path))[0] == "True\n"


def test_a_task_that_its_worker_read_spends_an_attempt(tmp_path):
    source = """
        import os
        import localray as ray

        @ray.remote(max_retries=0)
        def crash():
            with open("runs", "a") as runs:
                runs.write("x")
            os._exit(1)

        ray.init(num_cpus=1)
        try:
            ray.get(crash.remote())
        except ray.exceptions.WorkerCrashedError:
            print(open("runs").read())
    """
    assert run_driver(tmp_path, source, env=macos.environment(tmp_path))[0] == "x\n"


def test_a_download_does_not_ask_the_system_for_proxies(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with zipfile.ZipFile(tmp_path / "code.zip", "w") as archive:
        archive.writestr("top/data.txt", "downloaded")
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        source = f"""
            import os
            import localray as ray

            ray.init(runtime_env={{"working_dir": "http://127.0.0.1:{server.server_port}/code.zip"}})
            read = ray.remote(lambda: (open("data.txt").read(), os.environ.get("no_proxy")))
            print(*ray.get(read.remote()))
        """
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            output, _ = run_driver(tmp_path, source, env=macos.environment(tmp_path))
        finally:
            server.shutdown()
    assert output == "downloaded None\n"
