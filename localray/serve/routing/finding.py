"""Finds Serve's actors by name."""

from __future__ import annotations

from typing import Any

import localray as ray
from localray.exceptions import RaySystemError
from localray.serve.exceptions import RayServeException
from localray.serve.specs import CONTROLLER, NAMESPACE


def find(name: str) -> Any:
    """The actor's handle, or None."""
    try:
        return ray.get_actor(name, NAMESPACE)
    except ValueError:
        return None


def cause_of_death(name: str) -> str:
    """Why the actor of that name has died, or "" if that has been forgotten."""
    from localray.util.state import list_actors

    filters = [("name", "=", name), ("ray_namespace", "=", NAMESPACE), ("state", "=", "DEAD")]
    for actor in list_actors(filters=filters, detail=True, raise_on_missing_output=False):
        if actor.death_cause:
            return str(actor.death_cause["actor_died_error_context"]["error_message"])
    return ""


def kill(name: str) -> None:
    if actor := find(name):
        ray.kill(actor)


def has_runtime_ended() -> bool:
    """In local mode an actor outlasts it for a moment, in which all of its calls fail."""
    try:
        return not (ray.is_initialized() and ray.nodes())
    except RaySystemError:
        return True


def find_controller() -> Any:
    """Joins a standing cluster if there is one, but starts no runtime only to find it empty."""
    if not ray.is_initialized():
        try:
            ray.init("auto", namespace=NAMESPACE)
        except ConnectionError:
            return None
    return find(CONTROLLER)


def running_controller() -> Any:
    if (controller := find_controller()) is None:
        raise RayServeException(
            "There is no Serve instance running on this Ray cluster. Call serve.run() first."
        )
    return controller
