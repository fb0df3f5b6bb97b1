"""`init(logging_config=...)`. It changes the root logger, so each driver is a process."""

import json
import re

import pytest

import localray as ray
from tests.support import run_driver


def test_json_records_say_where_they_came_from(tmp_path):
    source = """
        import logging
        import localray as ray

        config = ray.LoggingConfig("JSON", additional_log_standard_attrs=["name"])
        ray.init(num_cpus=1, logging_config=config)
        log = logging.getLogger("app")

        @ray.remote
        def task():
            log.debug("too quiet")
            log.info("in a %s", "task", extra={"loss": 0.5})
            return ray.get_runtime_context().get_task_id()

        @ray.remote
        class Actor:
            def method(self):
                try:
                    1 / 0
                except ZeroDivisionError:
                    log.exception("in an actor")
                return ray.get_runtime_context().get_actor_id()

        log.info("in the driver")
        print(*ray.get([task.remote(), Actor.remote().method.remote()]))
    """
    stdout, stderr = run_driver(tmp_path, source)

    task_id, actor_id = stdout.split()
    records = [json.loads(line[line.index("{") :]) for line in stderr.splitlines()]
    task, actor, driver = sorted(records, key=lambda record: record["message"])
    assert (driver["message"], driver["name"]) == ("in the driver", "app")
    assert "task_id" not in driver
    assert task.items() >= {"message": "in a task", "task_id": task_id, "loss": 0.5}.items()
    assert actor.items() >= {"actor_id": actor_id, "task_name": "Actor.method"}.items()
    assert "ZeroDivisionError" in actor["exc_text"]
    assert driver["job_id"] == task["job_id"]


def test_text_is_the_default_and_a_second_init_replaces_the_first(tmp_path):
    source = """
        import logging
        import localray as ray

        ray.init(num_cpus=1, logging_config=ray.LoggingConfig("JSON"))
        ray.shutdown()
        ray.init(num_cpus=1, logging_config={"log_level": "WARNING"})
        logging.info("too quiet")
        logging.warning("once")
    """
    _, stderr = run_driver(tmp_path, source)

    assert re.fullmatch(r".*\tWARNING driver.py:\d+ -- once job_id=\w+ .*\n", stderr)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoding": "XML"}, "Invalid encoding type: XML"),
        ({"log_level": "LOUD"}, "log_level must be a level"),
        ({"additional_log_standard_attrs": ["funcname"]}, "funcname.*funcName"),
        ({"additional_log_standard_attrs": "name"}, "must be a list"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ray.LoggingConfig(**options)


def test_something_else_is_refused_before_anything_starts():
    with pytest.raises(TypeError, match="must be a LoggingConfig"):
        ray.init(logging_config="JSON")

    assert not ray.is_initialized()
