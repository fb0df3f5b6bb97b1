"""Running out of something fails one request, with the true cause, and only while it lasts."""

import os
import re
import shutil
import subprocess
import sys

import psutil
import pytest

import localray as ray
from localray.client import current
from localray.cluster_utils import Cluster
from localray.exceptions import RayError, RaySystemError
from localray.protocol.messages import ListLogs
from tests.cluster.conftest import cluster  # noqa: F401
from tests.cluster.support import finish, on, start
from tests.shortages import daemon_pid, descriptors_left, pin_soft_limit, run_at_start, use_dev_shm
from tests.store.test_store import run_with_mounts
from tests.support import PATIENCE, run_driver, wait_until

MIB = 2**20
LARGE = bytes(200_000)


@ray.remote(num_cpus=0)
class Helper:
    def call(self, function, *args):
        return function(*args)


def get(refs):
    return ray.get(refs, timeout=PATIENCE)


@pytest.fixture
def hard_limits(monkeypatch, tmp_path):
    pin_soft_limit(monkeypatch, tmp_path)


@pytest.fixture
def await_notice(capfd):
    seen = []

    def has_come(text):
        seen.append(capfd.readouterr().err)
        return text in "".join(seen) and "".join(seen)

    return lambda text: wait_until(lambda: has_come(text), f"the driver is told {text!r}")


# Descriptors


def test_a_daemon_with_few_descriptors_refuses_workers_and_clients_until_it_has_more(hard_limits):
    ray.init("local", num_cpus=1)
    old = Helper.remote()
    pid = get(old.call.remote(os.getpid))

    with descriptors_left(daemon_pid(), 4) as limit:
        cause = f"process {daemon_pid()} may have {limit}.*ulimit -n"
        with pytest.raises(RayError, match=cause):
            get(Helper.remote().call.remote(os.getpid))
        with pytest.raises(RaySystemError, match=cause):
            ray.put(LARGE)
        with pytest.raises(RayError, match=cause):
            get(old.call.remote(bytes, len(LARGE)))

    assert get(Helper.remote().call.remote(len, ray.put(LARGE))) == len(LARGE)
    assert get([old.call.remote(bytes, len(LARGE)), old.call.remote(os.getpid)]) == [LARGE, pid]


def test_a_daemon_with_no_descriptor_fails_one_request(hard_limits, await_notice):
    ray.init("local", num_cpus=1)
    helper = Helper.remote()
    get(helper.call.remote(os.getpid))

    with descriptors_left(daemon_pid()) as limit:
        with pytest.raises(RaySystemError, match=f"daemon cannot accept.*may have {limit}"):
            get(helper.call.remote(bytes, len(LARGE)))
        assert f"may have {limit}" in await_notice("makes new connections wait")

    assert get(helper.call.remote(bytes, len(LARGE))) == LARGE


def test_a_node_that_a_daemon_has_turned_away_copies_from_it_later(hard_limits, await_notice):
    with Cluster() as nodes:
        head = nodes.add_node(num_cpus=1, resources={"near": 1})
        ray.init(nodes.address)
        nodes.add_node(num_cpus=1, resources={"far": 1})
        helper = Helper.options(resources={"far": 1}).remote()
        get(helper.call.remote(os.getpid))
        near = Helper.options(resources={"near": 1}).remote()
        get(near.call.remote(os.getpid))
        large = ray.put(LARGE)

        with descriptors_left(head.pid):
            size = helper.call.remote(len, large)
            await_notice("makes new connections wait")
            with pytest.raises(RayError, match="daemon cannot accept"):  # Its turn comes second.
                get(near.call.remote(bytes, len(LARGE)))

        assert get(size) == len(LARGE)


def test_control_with_no_descriptor_refuses_a_driver_and_an_actor(hard_limits):
    address = ray.init("local", num_cpus=1)["address"]
    get((old := Helper.remote()).call.remote(os.getpid))
    joining = f"import localray; localray.init({address!r})"

    with descriptors_left(psutil.Process(daemon_pid()).ppid()) as limit:
        cause = f"control process cannot accept.*may have {limit}"
        driver = subprocess.run([sys.executable, "-c", joining], capture_output=True, text=True)
        assert re.search(f"ConnectionError.*{cause}", driver.stderr)
        with pytest.raises(RayError, match=cause):
            get([Helper.remote().call.remote(int) for _ in range(3)])  # One has a spare worker.
        assert get(old.call.remote(int)) == 0

    assert get(Helper.remote().call.remote(int)) == 0


def test_a_template_with_no_descriptor_fails_one_start(hard_limits):
    ray.init("local", num_cpus=1)
    get(Helper.remote().call.remote(os.getpid))
    (template,) = psutil.Process(daemon_pid()).children()

    with descriptors_left(template.pid), pytest.raises(RayError, match="ulimit -n"):
        get(Helper.remote().call.remote(os.getpid))

    assert get(Helper.remote().call.remote(os.getppid)) == template.pid


def test_a_caller_with_no_descriptor_harms_no_worker(hard_limits):
    ray.init("local", num_cpus=1)
    helper, other = Helper.remote(), Helper.remote()
    pid = get(other.call.remote(lambda handle: ray.get(handle.call.remote(os.getpid)), helper))
    task = ray.remote(max_retries=0)(lambda: os.getpid())
    workers = psutil.Process(pid).parent().children()

    with descriptors_left(os.getpid()):
        for call in (lambda: helper.call.remote(os.getpid), task.remote):
            with pytest.raises(RaySystemError, match="ulimit -n"):
                get(call())

    assert get(helper.call.remote(os.getpid)) == pid
    assert get(task.remote()) in [worker.pid for worker in workers]


@pytest.mark.parametrize("left", [0, 1, 2, 3])
def test_a_driver_that_first_uses_the_store_with_few_descriptors_can_try_again(tmp_path, left):
    source = f"""
        import os, resource
        import localray as ray

        ray.init(num_cpus=1)
        ref = ray.remote(lambda: bytes(200_000)).remote()
        ray.wait([ref], fetch_local=False)
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        hoard = []
        try:
            while True:
                hoard.append(os.dup(0))
        except OSError:
            for _ in range({left}):
                os.close(hoard.pop())

        for action in (lambda: ray.get(ref), lambda: ray.put(bytes(200_000))):
            try:
                action()
            except ray.exceptions.RaySystemError as error:
                print("may have 64" in str(error) or error)
        for fd in hoard:
            os.close(fd)
        print(ray.get(ref) == ray.get(ray.put(bytes(200_000))))
    """
    assert run_driver(tmp_path, source) == ("True\n" * 3, "")


def test_a_daemon_with_no_descriptor_fails_one_copy(hard_limits, cluster):  # noqa: F811
    (node,) = start(cluster, {"num_cpus": 1})
    get(ray.put(LARGE))
    finish(ref := ray.remote(lambda: bytes(200_000)).options(**on(node)).remote())

    with descriptors_left(daemon_pid()), pytest.raises(RaySystemError, match="ulimit -n"):
        get(ref)

    assert get(ref) == LARGE


def test_init_with_no_descriptor_names_the_limit(hard_limits):
    ray.init("local", num_cpus=1)
    ray.shutdown()

    with descriptors_left(os.getpid(), 2), pytest.raises(RaySystemError, match="ulimit -n"):
        ray.init("local", num_cpus=1)

    ray.init("local", num_cpus=1)


# Address space


def test_the_store_respects_a_limit_on_address_space(tmp_path):
    source = """
        import mmap, resource
        import localray as ray

        GIB = 2**30
        resource.setrlimit(resource.RLIMIT_AS, (GIB, resource.RLIM_INFINITY))
        try:
            ray.init(object_store_memory=GIB)
        except ValueError as error:
            print("ulimit -v" in str(error))
        ray.init(num_cpus=1)
        print(ray.cluster_resources()["object_store_memory"] == GIB / 8)
        ref = ray.remote(lambda: bytes(200_000)).remote()
        ray.wait([ref], fetch_local=False)

        hoard = []
        try:
            while True:
                hoard.append(mmap.mmap(-1, 2**25))
        except OSError:
            hoard.pop()
        try:
            ray.get(ref)
        except ray.exceptions.RaySystemError as error:
            print("may have 1 GiB of address space" in str(error) or error)
        hoard.clear()
        print(len(ray.get(ref)))
    """
    assert run_driver(tmp_path, source) == ("True\nTrue\nTrue\n200000\n", "")


# Disks


def test_a_full_log_disk_loses_no_output_and_logging_resumes(tmp_path):
    source = """
        import contextlib, glob, io, time

        @ray.remote
        def talk(text, lines):
            for _ in range(lines):
                print(text)

        shown, notices = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(shown), contextlib.redirect_stderr(notices):
            ray.init(num_cpus=1, _temp_dir="disk")
            ray.get(talk.remote("x" * 1000, 6000))
            while shown.getvalue().count("x\\n") < 6000 or not notices.getvalue():
                time.sleep(0.01)
            (log,) = glob.glob("disk/*/logs/workers.log")
            os.unlink(log)
            ray.get(talk.remote("again", 1))
            ray.shutdown()
        assert f"No space left on device for {os.path.abspath('disk')}" in notices.getvalue()
        print(notices.getvalue().count("\\n"), open(log).read().endswith("again\\n"))
    """
    assert run_with_mounts(tmp_path, {"disk": "size=1m"}, source) == "1 True\n"


def test_init_on_a_full_temp_disk_names_it(tmp_path):
    source = """
        os.environ["RAY_TMPDIR"] = "/mnt"
        with open("/mnt/filler", "wb", 0) as filler:
            filler.write(bytes(MIB))
        try:
            ray.init(num_cpus=1)
        except ray.exceptions.RaySystemError as error:
            print("No space left on device for /mnt" in str(error) or error, os.listdir("/mnt"))
        os.unlink("/mnt/filler")
        ray.init(num_cpus=1)
    """
    assert run_with_mounts(tmp_path, {"/mnt": "size=64k"}, source) == "True ['filler']\n"


def test_spilling_goes_on_after_its_directory_was_deleted(tmp_path):
    spill = tmp_path / "spill"

    def delete():
        # The daemon may be deleting the files of the previous round at the same time.
        shutil.rmtree(spill, ignore_errors=True)
        return not spill.exists()

    ray.init("local", object_store_memory=MIB, object_spilling_directory=spill)
    for _ in range(2):
        refs = [ray.put(bytes([number]) * 600_000) for number in range(4)]
        assert [data[0] for data in get(refs)] == [0, 1, 2, 3]
        assert any(spill.iterdir())
        wait_until(delete, "the directory is gone")


@pytest.mark.parametrize("reader", ["its own node", "another node"])
def test_a_result_whose_file_was_deleted_is_rebuilt(cluster, tmp_path, reader):  # noqa: F811
    spill = tmp_path / "spill"
    shape = {"num_cpus": 1, "object_store_memory": MIB}
    (node,) = start(cluster, shape, object_spilling_directory=str(spill))
    finish(ref := ray.remote(lambda: bytes(2 * MIB)).remote())

    shutil.rmtree(spill)

    if reader == "its own node":
        assert get(ray.remote(lambda data: len(data)).options(**on(node)).remote(ref)) == 2 * MIB
    else:
        assert len(get(ref)) == 2 * MIB


def test_a_socket_that_a_full_disk_refuses_is_named(tmp_path):
    source = """
        from localray.core import shortages
        from localray.transport import sockets

        try:
            sockets.listen(b"disk/socket")
        except OSError as error:
            print(shortages.cause(error))
    """
    output = run_with_mounts(tmp_path, {"disk": "nr_inodes=1"}, source)
    assert output.startswith("No space left on device for disk/socket.")


def test_a_spill_directory_that_cannot_be_made_is_not_called_full(tmp_path):
    ray.init("local", object_store_memory=MIB, object_spilling_directory=tmp_path / "spill")
    (tmp_path / "spill").rmdir()
    (tmp_path / "spill").touch()

    with pytest.raises(RayError, match=f"cannot spill to {tmp_path}/spill .*File exists"):
        ray.put(bytes(2 * MIB))

    (tmp_path / "spill").unlink()
    assert len(get(ray.put(bytes(2 * MIB)))) == 2 * MIB


# Shared memory


def test_dockers_small_shared_memory_is_left_to_others(tmp_path):
    source = """
        ray.init(num_cpus=1, object_spilling_directory="spill")
        refs = [ray.put(block(number, 4)) for number in range(4)]
        assert all(ray.get([check.remote(ref, n, 4) for n, ref in enumerate(refs)]))
        status = os.statvfs("/dev/shm")
        print(status.f_bfree == status.f_blocks, os.listdir("spill"))
    """
    assert run_with_mounts(tmp_path, {"/dev/shm": "size=8m"}, source) == "True []\n"


def test_the_store_grows_again_once_shared_memory_has_room(tmp_path, monkeypatch):
    use_dev_shm(monkeypatch, tmp_path)
    source = """
        import glob, time
        ray.init(num_cpus=1, object_store_memory=32 * MIB, object_spilling_directory="spill")

        def goes_to_a_file():
            before = set(glob.glob("spill/*/*"))
            assert is_block(ray.get(ref := ray.put(block(1, 6))), 1, 6)
            return bool(set(glob.glob("spill/*/*")) - before)

        with open("/dev/shm/filler", "wb") as filler:
            filler.write(bytes(15 * MIB))
        print(goes_to_a_file())
        os.unlink("/dev/shm/filler")
        while goes_to_a_file():
            time.sleep(0.2)
    """
    assert run_with_mounts(tmp_path, {"/dev/shm": "size=16m"}, source) == "True\n"


def test_a_node_with_no_shared_memory_says_why(tmp_path, monkeypatch):
    use_dev_shm(monkeypatch, tmp_path)
    source = """
        import sys
        sys.stderr = sys.stdout
        ray.init(num_cpus=1)
        assert ray.get(check.remote(ray.put(block(1)), 1))
    """
    output = run_with_mounts(tmp_path, {"/dev/shm": "ro"}, source)
    assert "keeps all objects in files" in output and "Read-only file system" in output


# Bugs


def plant(monkeypatch, directory, module, name):
    source = f"import localray.{module} as victim\nvictim.{name} = lambda *_, **__: 1 / 0"
    run_at_start(monkeypatch, directory, source)


def test_a_bug_in_answering_a_question_is_reported_and_survived(
    monkeypatch, tmp_path, await_notice
):
    plant(monkeypatch, tmp_path, "node.logs", "LogFiles.sizes")
    ray.init("local", num_cpus=1)

    assert current.client.control.ask(ListLogs()) == []

    assert "could not answer" in await_notice("ZeroDivisionError")
    assert get(ray.put(LARGE)) == LARGE


def test_a_bug_in_the_store_ends_the_node_and_says_so(monkeypatch, tmp_path, await_notice):
    plant(monkeypatch, tmp_path, "store.store", "Store.allocate")
    ray.init("local", num_cpus=1)

    with pytest.raises(RayError):
        ray.put(LARGE)

    assert "has to end. localray has a bug" in await_notice("ZeroDivisionError")
