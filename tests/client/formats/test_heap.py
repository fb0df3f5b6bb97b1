"""Data that its reader may change is right wherever the blob is, and whatever has run out."""

import gc
import os
import resource

import numpy as np
import pytest

import localray as ray
from localray.store import mappings
from tests.client.formats.support import MAPPED, echo, is_in_the_store

SMALL_STORE = 80 * 2**20


def filled_with(number, size=MAPPED):
    return np.ma.masked_array(np.full(size, float(number)))


def reuse_freed_memory():
    gc.collect()
    for _ in range(3):
        ray.get([echo.remote(ray.put(np.full(MAPPED, -1.0))) for _ in range(3)])


def check_is_private(ref, *, is_mapped):
    changed, other = ray.get(ref), ray.get(ref)
    changed += 1

    assert (changed.mean(), other.mean(), ray.get(ref).mean()) == (2, 1, 1)
    assert is_in_the_store(other.ctypes.data) == is_mapped


@pytest.mark.init(local_mode=True)
def test_in_local_mode(runtime):
    ref = ray.put(filled_with(1))

    assert ray.get(ray.remote(lambda array: array.__iadd__(1).mean()).remote(ref)) == 2
    check_is_private(ref, is_mapped=True)


@pytest.mark.init(object_store_memory=SMALL_STORE)
def test_a_blob_on_disk_is_mapped_or_else_copied(runtime):
    ref = ray.put(filled_with(1, SMALL_STORE // 8 + 1))
    check_is_private(ref, is_mapped=True)

    pinned = ray.get(ref)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        copy = ray.get(ref)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    copy += 1

    assert (copy.mean(), pinned.mean()) == (2, 1)
    assert not is_in_the_store(copy.ctypes.data)


def test_reads_take_no_descriptors_and_are_copied_past_the_most_mappings(runtime, monkeypatch):
    gc.collect()
    monkeypatch.setattr(mappings, "_MOST_MAPPINGS", 3)
    ref = ray.put(filled_with(1))
    held = [ray.get(ref)]
    descriptors = os.listdir("/proc/self/fd")
    held += [ray.get(ref), ray.get(ref)]

    assert len(os.listdir("/proc/self/fd")) <= len(descriptors)
    check_is_private(ref, is_mapped=False)
    held.clear()
    check_is_private(ref, is_mapped=True)


def test_a_view_outlives_its_value_and_its_ref(runtime):
    view = np.asarray(ray.get(ray.put(filled_with(1))))[5::2]
    reuse_freed_memory()

    assert (view == 1).all()


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_forked_child_keeps_what_its_parent_drops(runtime, gate):
    array = ray.get(ray.put(filled_with(1)))
    if not (child := os.fork()):
        try:
            gate.pass_through()
            os._exit(0 if (array == 1).all() else 1)
        finally:
            os._exit(2)
    del array
    reuse_freed_memory()
    gate.open()

    assert os.waitpid(child, 0)[1] == 0
