"""Runs CPython's own tests of its pool or its executor against ours: `python -m ... pool`."""

import importlib
import sys
import unittest

import localray
from localray.util import Executor
from localray.util.multiprocessing import Pool

LEFT_OUT = {
    "test_make_pool": "reads the private list of processes",
    "test_resource_warning": "sets private state",
    "test_interpreter_shutdown": "starts a script that imports the standard class",
    "test_submit_after_interpreter_shutdown": "starts a script that imports the standard class",
    "test_hang_gh83386": "starts a script that imports the standard class",
    "test_map_timeout": "is timed, and takes six seconds",
    "test_cancel_futures": "counts on a call having started by the time that submit returns",
}


def pool_cases():
    from test._test_multiprocessing import _TestPool

    class PoolTest(_TestPool, unittest.TestCase):
        TYPE = "processes"
        Pool = Pool
        # These are sent to workers, which can import the base class but not this one.
        _test_traceback = _TestPool._test_traceback
        _test_wrapped_exception = _TestPool._test_wrapped_exception

    return [PoolTest]


def executor_class(module, name):
    """The tests are one module in older Pythons, and a package in newer ones."""
    suite = importlib.import_module("test.test_concurrent_futures")
    if hasattr(suite, "__path__"):
        suite = importlib.import_module(f"{suite.__name__}.{module}")
    return getattr(suite, name)


def executor_cases():
    base = executor_class("util", "ExecutorMixin")
    mixins = (
        executor_class("executor", "ExecutorTest"),
        executor_class("test_shutdown", "ExecutorShutdownTest"),
    )
    members = {"executor_type": Executor}
    return [type(mixin.__name__, (mixin, base, unittest.TestCase), members) for mixin in mixins]


def main(which):
    cases = {"pool": pool_cases, "executor": executor_cases}[which]()
    names = unittest.defaultTestLoader.getTestCaseNames
    tests = [case(name) for case in cases for name in names(case) if name not in LEFT_OUT]
    localray.init("local", num_cpus=2)
    return not unittest.TextTestRunner().run(unittest.TestSuite(tests)).wasSuccessful()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
