"""`util.publish_status`, as far as control. The page's part is tested with the dashboard."""

import json

import numpy as np
import pytest

import localray as ray
from localray.protocol.messages import ListStatuses
from localray.util import publishing
from localray.util.state.source import connect
from tests.support import wait_until


def statuses():
    with connect(None, 30) as ask:
        return [(s.section, s.standing, json.loads(s.rows), s.trouble) for s in ask(ListStatuses())]


def test_it_is_described_only_at_its_ends_and_when_somebody_asks(runtime):
    looks = []

    def describe():
        looks.append(None)
        return [{"Looks": len(looks)}]

    with ray.util.publish_status("Work", describe) as publication:
        ray.get(ray.remote(lambda: None).remote())
        assert statuses() == [("Work", "open", [{"Looks": 2}], "")]
    publication.close()

    assert statuses() == statuses() == [("Work", "closed", [{"Looks": 3}], "")]


def test_it_outlasts_a_process_that_dies_and_a_describe_that_raises(runtime):
    @ray.remote
    class Publisher:
        def __init__(self):
            self.rows = [{"Name": "mine"}]
            ray.util.publish_status("Work", lambda: self.rows)

        def spoil(self):
            self.rows = ["no dict"]

    publisher = Publisher.remote()
    ray.get(publisher.spoil.remote())

    ((_, standing, rows, trouble),) = statuses()
    assert (standing, rows) == ("open", [{"Name": "mine"}])
    assert "must return a list of dicts" in trouble
    ray.kill(publisher)
    wait_until(lambda: statuses()[0][1:3] == ("orphaned", rows), "its process has ended")


def test_all_of_it_is_bounded_and_any_value_is_taken(runtime):
    odd = {1: np.int64(2), "a": np.float32(0.5), "b": float("nan"), "c": None, "d": "\ud800"}
    long = {"Text": "x" * 10**6, "Parts": [{"n": n} for n in range(1000)]}
    ray.util.publish_status("Rare", lambda: [odd, *[long] * 1000]).close()
    for _ in range(200):
        ray.util.publish_status("Common", list).close()
        ray.util.publish_status("Never closed", list)

    sections = [section for section, *_ in statuses()]
    (rows,) = (rows for section, _, rows, _ in statuses() if section == "Rare")

    assert sections.count("Never closed") == publishing.MOST_OPEN and sections.count("Common") == 50
    assert rows[0] == {"1": 2, "a": 0.5, "b": "nan", "c": "", "d": "\\ud800"}
    assert len(json.dumps(rows, separators=",:")) < publishing.MOST_BYTES + 100
    assert "left out" in rows[-1]["Text"] and "left out" in rows[1]["Parts"][-1]["n"]


def test_without_a_runtime_it_does_nothing_but_check_its_arguments():
    ray.util.publish_status("Work", pytest.fail).close()

    assert not ray.is_initialized()
    with pytest.raises(TypeError, match="describe must be a function"):
        ray.util.publish_status("Work", [])
    with pytest.raises(ValueError, match="section must be"):
        ray.util.publish_status("", list)
