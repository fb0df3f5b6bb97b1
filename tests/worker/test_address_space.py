"""Under `ulimit -v`, an actor's threads leave room for the store."""

from tests.support import run_driver


def test_an_actor_maps_the_store_before_its_threads_take_the_address_space(tmp_path):
    script = """
        import resource, threading
        resource.setrlimit(resource.RLIMIT_AS, (900 * 2**20,) * 2)
        import localray as ray

        @ray.remote(max_concurrency=16)
        class Loader:
            def __init__(self):
                self.all_running = threading.Barrier(12)

            def load(self):
                self.all_running.wait()
                return bytes(160_000)

        ray.init(num_cpus=1)
        loader = Loader.remote()
        print(sum(map(len, ray.get([loader.load.remote() for _ in range(12)]))))
    """

    assert run_driver(tmp_path, script)[0] == f"{12 * 160_000}\n"
