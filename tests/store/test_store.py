"""The object store under pressure: spilling, pins, full disks and scarce shared memory."""

import mmap
import shutil
import subprocess
import sys
import textwrap

import numpy as np
import psutil
import pytest

import localray as ray
from localray.exceptions import OutOfDiskError, RayError
from tests.in_workers.blocks import MIB, Reader, block, is_block
from tests.shortages import use_dev_shm
from tests.support import PATIENCE, run_driver, wait_for_exit, wait_until

STORE = 8  # MiB

PRELUDE = """
import os
import numpy as np
import localray as ray
from localray.exceptions import OutOfDiskError

MIB = 2**20

def block(number, mib=1):
    return np.arange(number, number + int(mib * MIB) // 8)

def is_block(array, number, mib=1):
    return np.array_equal(array, block(number, mib))

def refusal(action):
    try:
        action()
    except OutOfDiskError as error:
        return str(error)
    raise AssertionError("it was stored")

make, check = ray.remote(block), ray.remote(is_block)
"""


make, check = ray.remote(block), ray.remote(is_block)


@pytest.fixture
def spilled(tmp_path):
    """Starts a runtime with a small store. Call it for the spill files."""
    spill = tmp_path / "spill"
    ray.init("local", num_cpus=2, object_store_memory=STORE * MIB, object_spilling_directory=spill)
    return lambda: list(spill.glob("*/*"))


def run_with_mounts(directory, mounts, source):
    """Run a driver that alone sees a tmpfs, with the given options, on each given path."""
    for path in mounts:
        (directory / path).mkdir(exist_ok=True)
    steps = " && ".join(f"mount -t tmpfs -o {how} tmpfs {path}" for path, how in mounts.items())
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c", f'{steps} && exec "$@"', "sh"]
    options = {"cwd": directory, "capture_output": True, "text": True, "timeout": 2 * PATIENCE}
    if not shutil.which("unshare") or subprocess.run([*private, "true"], **options).returncode:
        pytest.skip("private mounts are not permitted here")
    (directory / "driver.py").write_text(PRELUDE + textwrap.dedent(source))
    driver = subprocess.run([*private, sys.executable, "driver.py"], **options)
    assert driver.returncode == 0, driver.stderr
    return driver.stdout


# Spilling


@pytest.mark.parametrize("store", [lambda n: ray.put(block(n)), make.remote], ids=["put", "task"])
def test_several_stores_worth_spills_reads_back_and_is_removed(spilled, store):
    refs = [store(number) for number in range(5 * STORE)]

    assert all(ray.get([check.remote(ref, number) for number, ref in enumerate(refs)]))
    assert all(is_block(ray.get(ref), number) for number, ref in enumerate(refs))
    assert len(spilled()) >= 4 * STORE

    refs.clear()
    wait_until(lambda: not spilled(), "the spill files are gone")


def test_tasks_that_write_read_and_drop_objects_of_all_sizes_at_once_see_their_own(spilled):
    @ray.remote(num_cpus=0.5)
    def churn(seed):
        random, kept = np.random.default_rng(seed), {}
        for number in range(1000 * seed, 1000 * seed + 60):
            mib = random.choice([0.11, 0.5, 1.3, 3, STORE + 1], p=[0.3, 0.3, 0.2, 0.15, 0.05])
            kept[number] = mib, ray.put(block(number, mib))
            if len(kept) > 5:
                chosen = random.choice(list(kept))
                mib, ref = kept.pop(chosen)
                assert is_block(ray.get(ref), chosen, mib)
        return kept

    for kept in ray.get([churn.remote(seed) for seed in range(4)]):
        assert all(is_block(ray.get(ref), number, mib) for number, (mib, ref) in kept.items())

    del kept
    wait_until(lambda: not spilled(), "the spill files are gone")


def test_an_object_larger_than_the_store_is_read_only_and_evicts_nothing(spilled):
    small, large = ray.put(block(1)), ray.put(block(2, 2 * STORE))

    assert ray.get([check.remote(small, 1), check.remote(large, 2, 2 * STORE)]) == [True, True]
    assert not ray.get(large).flags.writeable
    assert len(spilled()) == 1


def test_a_spilled_object_keeps_the_refs_inside_it(spilled):
    outer = ray.put((block(1), [ray.put(block(2))]))
    others = [ray.put(block(3)) for _ in range(2 * STORE)]
    assert len(spilled()) >= len(others) + 2 - STORE

    array, [inner] = ray.get(outer)

    assert is_block(array, 1) and is_block(ray.get(inner), 2)


def test_shutdown_removes_the_files_of_objects_that_are_still_held(spilled, tmp_path):
    array = ray.get(ray.put(block(1, 2 * STORE)))
    assert spilled()

    ray.shutdown()

    assert not list((tmp_path / "spill").iterdir())
    assert is_block(array, 1, 2 * STORE)


def test_a_deleted_spill_file_loses_its_own_object_only(spilled):
    lost = ray.put(block(1, STORE + 1))
    spilled()[0].unlink()
    kept = ray.put(block(2, STORE + 1))

    with pytest.raises(RayError):
        ray.get(lost)
    assert is_block(ray.get(kept), 2, STORE + 1)


# Pins


def test_a_store_full_of_arrays_in_use_takes_more_and_moves_none(spilled):
    arrays = [ray.get(ray.put(block(number))) for number in range(STORE)]
    reader = Reader.remote()
    ray.get(reader.keep.remote([make.remote(number) for number in range(STORE)]))

    more = [make.remote(number) for number in range(STORE)]

    assert all(ray.get([check.remote(ref, number) for number, ref in enumerate(more)]))
    assert all(is_block(array, number) for number, array in enumerate(arrays))
    assert ray.get(reader.is_intact.remote())


def test_a_killed_reader_gives_up_the_memory_that_it_used(spilled):
    reader = Reader.remote()
    ray.get(reader.keep.remote([ray.put(block(number)) for number in range(STORE)]))

    ray.kill(reader)

    def fits_in_memory():
        _ref = ray.put(block(0, STORE - 1))
        return not spilled()

    wait_until(fits_in_memory, "the store has room again")


def test_an_array_in_a_spill_file_outlives_its_ref(spilled):
    array = ray.get(ray.put(block(1, STORE + 1)))
    ray.put(block(2, STORE + 1))
    wait_until(lambda: len(spilled()) == 1, "the unread object is gone")
    assert is_block(array, 1, STORE + 1)

    del array
    wait_until(lambda: not spilled(), "the array's file is gone")


# No room anywhere


def test_an_object_larger_than_memory_and_disk_is_refused_wherever_it_is_made(spilled, tmp_path):
    size = 2 * (psutil.virtual_memory().total + shutil.disk_usage(tmp_path).total)

    def huge():
        """Pages that can only be read take no memory."""
        return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ), "u1")

    for attempt in (
        lambda: ray.put(huge()),
        lambda: check.remote(huge(), 0),
        lambda: ray.get(ray.remote(huge).remote()),
    ):
        with pytest.raises(OutOfDiskError, match=r"Cannot store.*object_spilling_directory"):
            attempt()

    assert not spilled()
    assert ray.get(check.remote(make.remote(1), 1))


def test_a_full_disk_names_sizes_and_holders_and_loses_nothing(tmp_path):
    source = """
        ray.init(num_cpus=1, object_store_memory=4 * MIB, object_spilling_directory="disk")
        refs = []
        refusal(lambda: refs.extend(ray.put(block(number)) for number in range(100)))
        assert len(refs) > 4
        arrays = ray.get(refs)

        message = refusal(lambda: ray.put(block(0)))
        assert f"by driver {os.getpid()}" in message and "Cannot store 1" in message, message
        refusal(lambda: ray.get(make.remote(0)))
        assert all(is_block(array, number) for number, array in enumerate(arrays))
        print(ray.get(check.remote(refs[0], 0)))
    """
    assert run_with_mounts(tmp_path, {"disk": "size=8m"}, source) == "True\n"


@pytest.mark.parametrize("mib", [2, 16])
def test_the_room_of_a_dropped_object_can_be_used_at_once(tmp_path, mib):
    source = f"""
        ray.init(num_cpus=1, object_store_memory=MIB, object_spilling_directory="disk")
        array = block(1, {mib})
        for _ in range(50):
            ray.put(array)  # The disk has room for one.
        print(is_block(ray.get(ray.put(array)), 1, {mib}))
    """
    assert run_with_mounts(tmp_path, {"disk": f"size={mib + 2}m"}, source) == "True\n"


def test_a_disk_that_has_room_but_refuses_files_loses_nothing(tmp_path):
    source = """
        ray.init(num_cpus=1, object_store_memory=4 * MIB, object_spilling_directory="disk")
        refs = []
        refusal(lambda: refs.extend(ray.put(block(number)) for number in range(100)))
        print(all(is_block(array, number) for number, array in enumerate(ray.get(refs))))
    """
    assert run_with_mounts(tmp_path, {"disk": "size=200m,nr_inodes=5"}, source) == "True\n"


# Shared memory


@pytest.mark.parametrize(
    ("shm", "store"),
    [("size=8m", None), ("size=8m", 64 * MIB), ("ro", 64 * MIB), ("ro,size=4k", None)],
    ids=["small", "smaller-than-the-store", "unusable", "none"],
)
def test_scarce_shared_memory_falls_back_to_disk(tmp_path, monkeypatch, shm, store):
    use_dev_shm(monkeypatch, tmp_path)
    source = f"""
        ray.init(num_cpus=2, object_store_memory={store})
        sizes = [1, 2, 12, 3, 3, 3, 12, 1]
        make = make.options(max_retries=0)  # A retry would hide a SIGBUS.
        refs = [(make.remote(n, mib), ray.put(block(n, mib))) for n, mib in enumerate(sizes)]
        for n, mib in enumerate(sizes):
            assert all(is_block(ray.get(ref), n, mib) for ref in refs[n])
        print(all(ray.get([check.remote(refs[n][1], n, mib) for n, mib in enumerate(sizes)])))
    """
    assert run_with_mounts(tmp_path, {"/dev/shm": shm}, source) == "True\n"


def test_the_store_has_no_name_that_a_logout_could_remove(tmp_path, monkeypatch):
    use_dev_shm(monkeypatch, tmp_path)
    source = """
        ray.init(num_cpus=1)
        ref = ray.put(block(1))
        print(os.listdir("/dev/shm"), ray.get(check.remote(ref, 1)))
    """
    assert run_with_mounts(tmp_path, {"/dev/shm": "size=64m"}, source) == "[] True\n"


def test_a_worker_that_used_the_store_exits_without_harm(spilled):
    ref, reader = ray.put(block(0)), Reader.remote()
    pid = ray.get(reader.keep.remote([ref]))

    del reader
    wait_for_exit(pid)

    assert ray.get(check.remote(ref, 0))


def test_no_resource_tracker_runs_or_warns(tmp_path):
    source = """
        import psutil
        ray.init(num_cpus=1)
        assert ray.get(ray.remote(max_calls=1)(is_block).remote(make.remote(1), 1))
        for process in psutil.Process().children(recursive=True):
            try:
                assert "resource_tracker" not in " ".join(process.cmdline())
            except psutil.NoSuchProcess:
                pass
    """
    assert run_driver(tmp_path, PRELUDE + textwrap.dedent(source)) == ("", "")


def test_arrays_outlive_shutdown_and_a_later_runtime_leaves_them_alone(tmp_path):
    source = """
        kept = []
        for number in range(2):
            ray.init(num_cpus=1, object_store_memory=2 * MIB)
            kept += [(ray.get(ray.put(block(number, mib))), number, mib) for mib in (1, 3)]
            ray.shutdown()
        print(all(is_block(*each) for each in kept))
    """
    assert run_driver(tmp_path, PRELUDE + textwrap.dedent(source)) == ("True\n", "")


def test_far_more_large_objects_than_descriptors_can_be_in_use(tmp_path):
    source = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        ray.init(num_cpus=1, object_store_memory=32 * MIB)  # Half of them are files.
        refs = [ray.put(block(number, 0.1)) for number in range(600)]

        def are_intact(refs):
            return all(is_block(array, n, 0.1) for n, array in enumerate(ray.get(refs)))

        print(are_intact(refs), ray.get(ray.remote(are_intact).remote(refs)))
    """
    assert run_driver(tmp_path, PRELUDE + textwrap.dedent(source))[0] == "True True\n"
