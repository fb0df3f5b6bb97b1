"""unidist starts the runtime itself, and offers its tasks and actors under other names."""

import unidist
from unidist.config import Backend, CpuCount, RayObjectStoreMemory

Backend.put("ray")
CpuCount.put(2)
RayObjectStoreMemory.put(200 * 2**20)
unidist.init()


@unidist.remote(num_returns=2)
def divide(number, divisor):
    return divmod(number, divisor)


@unidist.remote
class Total:
    def __init__(self):
        self.value = 0

    def add(self, amount):
        self.value += amount
        return self.value


total = Total.remote()
sums = [total.add.remote(part) for part in divide.remote(unidist.put(17), 5)]
assert unidist.wait(sums, num_returns=2)[1] == []
assert unidist.get(sums) == [3, 5]
assert unidist.num_cpus() == 2
