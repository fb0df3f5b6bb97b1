"""A generator that lends its CPUs while it waits for its reader, as Data's tasks do."""

import localray as ray
from tests.support import PATIENCE, wait_until


def test_a_paused_generator_can_lend_its_cpus_and_takes_them_back(runtime, gate):
    @ray.remote(num_cpus=2, _generator_backpressure_num_objects=1, _generator_lends_cpus=True)
    def pause():
        gate.arrive()
        yield 1
        gate.pass_through()
        yield 2

    stream = pause.remote()
    gate.wait_for_arrivals()
    assert ray.get(ray.remote(lambda: "ran").remote(), timeout=PATIENCE) == "ran"

    assert ray.get(next(stream)) == 1
    gate.wait_for_arrivals(2)
    wait_until(lambda: "CPU" not in ray.available_resources(), "it has its CPUs again")
    gate.open()
    assert ray.get(list(stream)) == [2]
