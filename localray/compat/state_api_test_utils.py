"""`ray._private.state_api_test_utils`."""

from localray.util.state import list_tasks


def verify_failed_task(name: str, error_type: str, error_message: str | list[str]) -> bool:
    """Raise unless the one task of this name failed so, with each of these texts in its message."""
    tasks = list_tasks(filters=[("name", "=", name)], detail=True)
    texts = [error_message] if isinstance(error_message, str) else error_message
    if [(task.state, task.error_type) for task in tasks] != [("FAILED", error_type)] or not all(
        text in tasks[0]["error_message"] for text in texts
    ):
        raise AssertionError(f"Expected one {name!r} with {error_type} and {texts}, got {tasks}.")
    return True
