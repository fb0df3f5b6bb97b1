"""Runs the reads of a Dataset in this process, with no runtime."""

from localray import data
from localray.data import blocks


class Here:
    cpus = default_num_blocks = 1

    @property
    def context(self):
        return data.DataContext.get_current()

    def collect(self, flow):
        return [piece for work in flow.work(self) for piece in work.make()]


def work_of(dataset):
    return list(dataset._node.lower().work(Here()))


def read_here(dataset):
    return [
        row for work in work_of(dataset) for each in work.make() for row in blocks.to_rows(each)
    ]
