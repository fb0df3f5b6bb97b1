"""A driver that runs random programs without end, and reports each as a line of JSON.

It rests for as long as a certain file exists. An error ends it, unless that names a shortage.
"""

import faulthandler
import gc
import json
import os
import random
import signal
import sys
import time
import traceback

import localray as ray
from localray.core.ids import PlacementGroupID
from localray.util import placement_group_table, remove_placement_group
from localray.util.placement_group import PlacementGroup
from tests.chaos import workloads
from tests.chaos.workloads import SHORTAGES, Round, WrongAnswer


class Interrupts:
    """Ctrl-C lands anywhere in a program, and nowhere in the book-keeping around it."""

    def __init__(self):
        self._armed = False
        signal.signal(signal.SIGINT, self._on_signal)

    def survives(self, program, round):
        try:
            try:
                self._armed = True
                program(round)
                round.verify()
            finally:
                self._armed = False
        except KeyboardInterrupt:
            return False
        return True

    def _on_signal(self, *_):
        if self._armed:
            self._armed = False
            raise KeyboardInterrupt


def play(rng, interrupts, programs):
    program, round = rng.choice(programs), Round(rng)
    started, outcome = time.monotonic(), "done"
    print("starting", program.__name__, file=sys.stderr)
    try:
        if not interrupts.survives(program, round):
            outcome = "interrupted"
            round.verify()
    except WrongAnswer:
        raise
    except Exception as error:  # A library, or an actor that could not start, only names it.
        text = "".join(traceback.format_exception_only(error))
        if not (outcome := next((key for key, sign in SHORTAGES.items() if sign in text), None)):
            raise
        print(text, file=sys.stderr)
    for group in round.groups if outcome == "done" else own_groups():
        remove_placement_group(group)
    return {
        "program": program.__name__,
        "outcome": outcome,
        "started": started,
        "seconds": time.monotonic() - started,
        "answers": round.answers,
        "excused": round.excused,
    }


def own_groups():
    """An interrupt may have come between making a group and noting it."""
    job = ray.get_runtime_context().get_job_id()
    for id, row in placement_group_table().items():
        if id.endswith(job) and row["state"] != "REMOVED":
            yield PlacementGroup(PlacementGroupID.from_hex(id))


def main(address, seed, rest_flag, reports, kind):
    faulthandler.register(signal.SIGUSR1)
    rng, interrupts = random.Random(seed), Interrupts()
    programs, tidy = workloads.PROGRAMS, lambda: None
    if kind == "libraries":
        from tests.chaos import libraries  # The other drivers are spared its slow imports.

        programs, tidy = libraries.PROGRAMS, libraries.tidy
    ray.init(address)
    list(own_groups())  # Its imports would fail in a shortage of descriptors.
    with open(int(reports), "w", buffering=1) as pipe:
        while True:
            print(json.dumps(play(rng, interrupts, programs)), file=pipe)
            if os.path.exists(rest_flag):
                tidy()
                gc.collect()
                print(json.dumps({"outcome": "resting"}), file=pipe)
                while os.path.exists(rest_flag):
                    time.sleep(0.01)


if __name__ == "__main__":
    main(*sys.argv[1:])
