"""Arrays whose damage shows, and an actor that keeps them in use."""

import os

import numpy as np

import localray as ray

MIB = 2**20


def block(number, mib=1):
    """Every element differs from its neighbours', so a shifted or mixed-up copy shows."""
    return np.arange(number, number + int(mib * MIB) // 8)


def is_block(array, number, mib=1):
    return np.array_equal(array, block(number, mib))


@ray.remote
class Reader:
    def keep(self, refs):
        self.arrays = ray.get(refs)
        return os.getpid()

    def is_intact(self):
        return all(is_block(array, number) for number, array in enumerate(self.arrays))
