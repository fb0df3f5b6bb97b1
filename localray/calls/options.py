"""The options of tasks, actors and methods: which exist, what they accept and what they mean."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from numbers import Integral
from typing import Any

import cloudpickle

from localray.calls import placement
from localray.client.refs import Entry, ref_to
from localray.client.tasks import Plan
from localray.core import labels, resources, runtime_env
from localray.core.text import check_name, check_text, suggestion
from localray.rpc.specs import CallOptions

Options = Mapping[str, Any]
Check = Callable[[str, Any], object]

_MOST_RETURNS = 2**24
_DEFAULT_CALL = CallOptions()


def _whole_number(name: str, value: object, least: int, most: int = 2**63 - 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an int, but got {value!r}.")
    if not least <= int(value) <= most:
        rule = {-1: "cannot be negative, except -1 for no limit", 0: "cannot be negative"}
        problem = f"cannot exceed {most:,}" if int(value) > most else rule.get(least)
        raise ValueError(f"{name} {problem or f'must be at least {least}'}, but got {value}.")


def _flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, but got {value!r}.")


def _one_of(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{name} must be one of {', '.join(map(repr, choices))}, but got {value!r}.")


def _num_returns(name: str, value: object) -> None:
    if value in ("streaming", "dynamic"):
        raise ValueError(f"localray does not support {name}={value!r}. Give the number of results.")
    _whole_number(name, value, 0, _MOST_RETURNS)


def _retry_exceptions(name: str, value: object) -> None:
    if not isinstance(value, bool | list | tuple):
        raise TypeError(f"{name} must be a bool or a list of exception classes, but got {value!r}.")
    for cls in () if isinstance(value, bool) else value:
        if not (isinstance(cls, type) and issubclass(cls, BaseException)):
            raise ValueError(f"{name} must list exception classes, but has {cls!r}.")


def _concurrency_groups(name: str, value: object) -> None:
    if not isinstance(value, dict):
        raise TypeError(f"{name} must be a dict such as {{'io': 2}}, but got {value!r}.")
    for group, limit in value.items():
        check_name(f"A key of {name}", group)
        _whole_number(f"{name}[{group!r}]", limit, 1)


_limit = partial(_whole_number, least=-1)

_PLACEMENT: dict[str, Check] = {
    "enable_task_events": _flag,
    "memory": resources.check_amount,
    "num_cpus": resources.check_amount,
    "num_gpus": resources.check_gpus,
    "resources": resources.check_custom,
    "runtime_env": runtime_env.check,
    "scheduling_strategy": placement.check_strategy,
    "accelerator_type": check_name,
    "label_selector": labels.parse_selector,
    "placement_group": placement.check_group,
    "placement_group_bundle_index": partial(_whole_number, least=-1),
    "placement_group_capture_child_tasks": _flag,
}
TASK: dict[str, Check] = {
    **_PLACEMENT,
    "max_calls": partial(_whole_number, least=0),
    "max_retries": _limit,
    "name": check_text,
    "num_returns": _num_returns,
    "retry_exceptions": _retry_exceptions,
}
ACTOR: dict[str, Check] = {
    **_PLACEMENT,
    "allow_out_of_order_execution": _flag,
    "concurrency_groups": _concurrency_groups,
    "get_if_exists": _flag,
    "lifetime": partial(_one_of, choices=("detached", "non_detached")),
    "max_concurrency": partial(_whole_number, least=1),
    "max_pending_calls": _limit,
    "max_restarts": _limit,
    "max_task_retries": _limit,
    "name": check_name,
    "namespace": check_name,
}
METHOD: dict[str, Check] = {
    "concurrency_group": check_name,
    "enable_task_events": _flag,
    "max_task_retries": _limit,
    "name": check_text,
    "num_returns": _num_returns,
    "retry_exceptions": _retry_exceptions,
}


def validate(options: Options, known: dict[str, Check], owner: str) -> None:
    """None is accepted everywhere, and means the default."""
    for name, value in options.items():
        if name not in known:
            hint = suggestion(name, known)
            valid = "" if hint.startswith("Choose") else f" Valid ones: {', '.join(sorted(known))}."
            raise ValueError(f"Invalid option keyword {name} for {owner}. {hint}{valid}")
        if value is not None:
            known[name](name, value)


def get(options: Options, name: str, default: Any) -> Any:
    value = options.get(name)
    return default if value is None else value


def call_options(options: Options) -> CallOptions | None:
    retry_on = options.get("retry_exceptions")
    classes = (Exception,) if retry_on is True else tuple(retry_on or ())
    chosen = CallOptions(
        name=get(options, "name", ""),
        num_returns=int(get(options, "num_returns", 1)),
        # A process keeps the GPU memory that a task has taken, so as in Ray it ends with the task.
        max_calls=int(get(options, "max_calls", bool(options.get("num_gpus")))),
        retry_exceptions=cloudpickle.dumps(classes) if classes else b"",
        group=get(options, "concurrency_group", ""),
    )
    return None if chosen == _DEFAULT_CALL else chosen


def shape_results(plan: Plan, results: list[Entry]) -> Any:
    """What `.remote()` returns, by `num_returns`: nothing, a ref, or a list of refs."""
    if plan.returns > 1:
        return [ref_to(entry) for entry in results]
    return None if plan.options and not plan.options.num_returns else ref_to(results[0])


def refuse_generator(name: str, options: Options) -> None:
    if get(options, "num_returns", 1) == 1:
        raise ValueError(
            f"{name} is a generator, and localray does not stream results. Return a list, or "
            "set num_returns to the number of values that it yields."
        )
