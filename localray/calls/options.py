"""The options of tasks, actors and methods: which exist, what they accept and what they mean."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Integral, Real
from typing import Any

from localray.calls import placement
from localray.client import portability
from localray.client.calls.task import Task
from localray.client.generators import ObjectRefGenerator
from localray.client.objects import pickling
from localray.client.owners import client_of
from localray.client.refs import ref_to
from localray.core import additions, labels, resources
from localray.core.refusals import TypeOrValueError
from localray.core.text import check_name, check_text, suggestion
from localray.exceptions import TaskTimeoutError
from localray.protocol.messages import UNLIMITED
from localray.protocol.specs import CallOptions
from localray.shipping import runtime_env

Options = Mapping[str, Any]
Check = Callable[[str, Any], object]

_MOST_RETURNS = 2**24
_DEFAULT_CALL = CallOptions()
_BACKPRESSURE = "_generator_backpressure_num_objects"
ACTOR_BACKPRESSURE = "_actor_generator_backpressure_num_objects"
_IMMUTABLE = frozenset({type(None), bool, int, float, str})
# Each use of these must reach the portability check.
_UNPORTABLE = frozenset(name.removeprefix("the option ") for name in additions.LOCAL_ONLY)
_NEVER_NONE_IN_RAY = frozenset(
    {"enable_task_events", "get_if_exists", "placement_group_bundle_index", "retry_exceptions"}
)
STREAMS = ("streaming", "dynamic")


def _whole_number(name: str, value: object, least: int, most: int = 2**63 - 1) -> None:
    if not isinstance(value, Integral):
        raise TypeError(f"{name} must be an int, but got {value!r}.")
    if not least <= int(value) <= most:
        rule = {-1: "cannot be negative, except -1 for no limit", 0: "cannot be negative"}
        problem = f"cannot exceed {most:,}" if int(value) > most else rule.get(least)
        raise ValueError(f"{name} {problem or f'must be at least {least}'}, but got {value}.")


def _amount(name: str, value: object, check: Check = resources.check_amount) -> None:
    check(name, int(value) if isinstance(value, bool) else value)  # As in `num_gpus=use_gpu`.


def _custom_resources(name: str, value: Any) -> None:
    resources.check_custom(name, value)
    if resources.MEMORY in value or resources.STORE_MEMORY in value:
        portability.note_refused("memory among the custom resources")


def _flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, but got {value!r}.")


def _one_of(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{name} must be one of {', '.join(map(repr, choices))}, but got {value!r}.")


def _num_returns(name: str, value: object) -> None:
    if not isinstance(value, str):
        _whole_number(name, value, 0, _MOST_RETURNS)
    elif value not in STREAMS:
        raise TypeOrValueError(
            f"{name} must be an int, 'streaming' or 'dynamic', but got {value!r}."
        )


def _backpressure(name: str, value: object) -> None:
    _whole_number(name, value, -1, UNLIMITED // 2)
    if value == 0:
        raise ValueError(f"{name}=0 is not allowed. Use 1 or more, or -1 for no limit.")


def _duration(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number of seconds, but got {value!r}.")
    if not float(value) > 0:
        raise ValueError(f"{name} must be above 0, or None for no limit, but got {value}.")


def _retry_exceptions(name: str, value: object) -> None:
    if not isinstance(value, bool | list | tuple):
        raise TypeError(f"{name} must be a bool or a list of exception classes, but got {value!r}.")
    for cls in () if isinstance(value, bool) else value:
        if not (isinstance(cls, type) and issubclass(cls, BaseException)):
            raise ValueError(f"{name} must list exception classes, but has {cls!r}.")
        if not issubclass(cls, Exception):
            portability.note_refused("retry_exceptions with a class that is not an Exception")


def _concurrency_groups(name: str, value: object) -> None:
    if value == []:
        return
    if not isinstance(value, dict):
        raise TypeError(f"{name} must be a dict such as {{'io': 2}}, but got {value!r}.")
    for group, limit in value.items():
        check_name(f"A key of {name}", group)
        _whole_number(f"{name}[{group!r}]", limit, 0)


def _labels(name: str, value: object) -> None:
    if not isinstance(value, dict):
        raise TypeError(f"{name} must be a dict of strings, but got {value!r}.")


def _remote_function(name: str, value: object) -> None:
    if not hasattr(value, "_template_for"):
        raise TypeError(f"{name} must be a remote function, but got {value!r}.")


def _store_memory_of_task(name: str, value: object) -> None:
    raise ValueError(f"Setting {name!r} is not implemented for tasks. Leave it out.")


def _store_memory_of_actor(name: str, value: object) -> None:
    _whole_number(name, value, 0)
    text = f"Setting {name!r} for actors is deprecated, and reserves nothing. Leave it out."
    warnings.warn(text, DeprecationWarning, stacklevel=4)


def _objects_per_yield(name: str, value: object) -> None:
    if value != 1:
        raise ValueError(f"localray supports only {name}=1. Yield the objects one by one.")


_limit = partial(_whole_number, least=-1)

_PLACEMENT: dict[str, Check] = {
    "enable_task_events": _flag,
    "memory": _amount,
    "num_cpus": _amount,
    "num_gpus": partial(_amount, check=resources.check_gpus),
    "resources": _custom_resources,
    "runtime_env": runtime_env.check,
    "scheduling_strategy": placement.check_strategy,
    "accelerator_type": check_name,
    "label_selector": labels.parse_selector,
    "fallback_strategy": labels.parse_fallbacks,
    "placement_group": placement.check_group,
    "placement_group_bundle_index": partial(_whole_number, least=-1),
    "placement_group_capture_child_tasks": _flag,
    "_labels": _labels,
}
TASK: dict[str, Check] = {
    **_PLACEMENT,
    "_generator_lends_cpus": _flag,
    "_overdraws_cpus": partial(_one_of, choices=("always",)),
    "max_calls": partial(_whole_number, least=0),
    "max_retries": _limit,
    "name": check_text,
    "num_returns": _num_returns,
    "object_store_memory": _store_memory_of_task,
    "retry_exceptions": _retry_exceptions,
    "timeout": _duration,
    "writable_args": _flag,
    "_num_objects_per_yield": _objects_per_yield,
    _BACKPRESSURE: _backpressure,
}
ACTOR: dict[str, Check] = {
    **_PLACEMENT,
    "allow_out_of_order_execution": _flag,
    "concurrency_groups": _concurrency_groups,
    "enable_tensor_transport": _flag,
    "get_if_exists": _flag,
    "lifetime": partial(_one_of, choices=("detached", "non_detached")),
    "max_concurrency": partial(_whole_number, least=0),
    "max_pending_calls": _limit,
    "max_restarts": _limit,
    "max_task_retries": _limit,
    "name": check_name,
    "namespace": check_name,
    "object_store_memory": _store_memory_of_actor,
    "writable_args": _flag,
    "_overdraws_cpus": partial(_one_of, choices=("always", "on_restart")),
    ACTOR_BACKPRESSURE: _backpressure,
}
METHOD: dict[str, Check] = {
    "concurrency_group": check_text,
    "enable_task_events": _flag,
    "max_task_retries": _limit,
    "name": check_text,
    "num_returns": _num_returns,
    "retry_exceptions": _retry_exceptions,
    "tensor_transport": check_name,
    "writable_args": _flag,
    "_consume_once": _flag,
    "_stand_in": _remote_function,
    "_labels": _labels,
    "_num_objects_per_yield": _objects_per_yield,
    _BACKPRESSURE: _backpressure,
}


def validate(
    options: Options, known: dict[str, Check], owner: str, unknown: type[ValueError] = ValueError
) -> None:
    """None is accepted everywhere, and means the default. `unknown` is raised for a wrong name."""
    for name, value in options.items():
        if name == "timeout" and name not in known:
            raise ValueError(
                f"timeout is an option of tasks, not of {owner}: only ending the actor could "
                "enforce it. Use get(ref, timeout=...), and then cancel() or kill()."
            )
        if name not in known:
            hint = suggestion(name, known)
            valid = "" if hint.startswith("Choose") else f" Valid ones: {', '.join(sorted(known))}."
            raise unknown(f"Invalid option keyword {name} for {owner}. {hint}{valid}")
        if value is not None:
            known[name](name, value)
            if type(value) not in _IMMUTABLE and _is_foreign_number(value):
                portability.note_refused("an option that is a number of numpy's or a fraction")
        elif name in _NEVER_NONE_IN_RAY and known is not METHOD:
            portability.note_refused("None for an option that has a default of another type")
        portability.note_option(name)


def validate_for_method(options: Options) -> None:
    """Those of one call, which Ray takes as the keywords of a function."""
    validate(options, METHOD, "actor methods", TypeOrValueError)


def _is_foreign_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, int | float)


def cache_key(options: Options) -> object:
    """Equal for options that are sure to mean the same, and None for those that may not."""
    types = tuple(map(type, options.values()))  # 1 equals True, but only one of them is a count.
    if _IMMUTABLE.issuperset(types) and _UNPORTABLE.isdisjoint(options):
        return types, *options.items()
    return None


def get(options: Options, name: str, default: Any) -> Any:
    value = options.get(name)
    return default if value is None else value


def call_options(
    name: str, options: Options, *, is_generator: bool, most_unread: int = -1
) -> CallOptions | None:
    """`most_unread` is an actor's limit for all its generators."""
    retry_on = options.get("retry_exceptions")
    classes = (BaseException,) if retry_on is True else tuple(retry_on or ())
    returns = get(options, "num_returns", "streaming" if is_generator else 1)
    if returns in STREAMS and not is_generator:
        raise ValueError(
            f"num_returns={returns!r} can only be used with generator functions, and {name} has "
            "no `yield`."
        )
    chosen = CallOptions(
        name=get(options, "name", ""),
        num_returns=1 if returns in STREAMS else int(returns),
        # A process keeps the GPU memory that a task has taken, so as in Ray it ends with the task.
        max_calls=int(get(options, "max_calls", bool(options.get("num_gpus")))),
        retry_exceptions=pickling.dumps(classes) if classes else b"",
        group=get(options, "concurrency_group", ""),
        timeout=float(get(options, "timeout", 0)),
        retry_timeouts=issubclass(TaskTimeoutError, classes),
        writable_args=get(options, "writable_args", False),
    )
    if is_generator:
        chosen.yields = returns if returns in STREAMS else "counted"
    if returns == "streaming":  # Nobody could read the others before they end.
        limits = (int(get(options, _BACKPRESSURE, -1)), most_unread)
        chosen.lends_when_paused = get(options, "_generator_lends_cpus", False)
        chosen.backpressure = min((limit for limit in limits if limit > 0), default=0)
    return None if chosen == _DEFAULT_CALL else chosen


def shape_results(task: Task, options: CallOptions) -> Any:
    """What `.remote()` returns, by `num_returns`: nothing, a ref, a list or a generator of refs."""
    if task.stream:
        outcome, is_read = task.results[0], options.yields == "streaming"
        result: object = ObjectRefGenerator(task.stream, outcome) if is_read else ref_to(outcome)
        client_of(outcome).submitter.start_stream(task)
        return result
    if options.num_returns > 1:
        return [ref_to(entry) for entry in task.results]
    return ref_to(task.results[0]) if options.num_returns else None
