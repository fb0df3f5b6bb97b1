"""ray-map maps in batches, with backpressure, and hands errors over as values."""

import ray
from ray_map import RayMap


def square(number):
    if number == 3:
        raise ValueError("as it should")
    return number**2


ray.init(num_cpus=2, include_dashboard=False)
mapper = RayMap(square, batch_size=4)
assert mapper.map(range(4, 50)) == [number**2 for number in range(4, 50)]
results = dict(mapper.imap(range(6), keep_order=False, safe_exceptions=True, ret_args=True))
assert isinstance(results.pop(3), Exception)
assert results == {0: 0, 1: 1, 2: 4, 4: 16, 5: 25}
