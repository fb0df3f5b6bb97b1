"""Describes what users can rely on, as a flat mapping from a name to what is known of it.

snapshot.json is what this printed for the first release. Never regenerate it from later code.

    PYTHONPATH=<checkout of 4dea99d> python tests/released_surface/describe.py > snapshot.json
"""

import ast
import enum
import importlib
import inspect
import json
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import click
from _pytest.fixtures import getfixturemarker

import localray
from compatibility import reference, survey
from localray.compat.paths import PRIVATE_PATHS

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # pytest depends on it.

# Ray programs import from these modules too, although the reference lists their names elsewhere.
_OTHER_MODULES = [
    "localray.cloudpickle",
    "localray.tune.error",
    "localray.tune.execution.placement_groups",
    "localray.tune.experiment",
    "localray.tune.experiment.trial",
    "localray.tune.registry",
    "localray.tune.result_grid",
    "localray.types",
]
# The special methods that a caller uses through syntax, and Ray's names that libraries use.
_UNDERSCORED = {
    *("__aenter__", "__aexit__", "__aiter__", "__anext__", "__await__", "__call__"),
    *("__contains__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__"),
    *("__next__", "__setitem__", "_actor_id", "_on_completed"),
}


def describe():
    project = tomllib.loads((Path(localray.__file__).parents[1] / "pyproject.toml").read_text())
    script = project["project"]["scripts"]["localray"]
    plugin = project["project"]["entry-points"]["pytest11"]["localray"]
    module, _, function = script.partition(":")
    return {
        "entry point console_scripts": {"value": script},
        "entry point pytest11": {"value": plugin},
        **{f"alias {path}": {} for path in PRIVATE_PATHS},
        **dict(_modules()),
        **dict(_plugin(importlib.import_module(plugin))),
        **dict(_command("localray", getattr(importlib.import_module(module), function))),
    }


def signature(function):
    """A list of `[name, kind]`, or of `[name, kind, default]` for an optional parameter."""
    return [
        [each.name, each.kind.name, *([] if each.default is each.empty else [_plain(each.default)])]
        for each in inspect.signature(function).parameters.values()
    ]


def _modules():
    public = {value for values in reference.contents().values() for value in values.values()}
    for path in [*reference.MODULES, *_OTHER_MODULES]:
        if (module := survey.load(path)) is None:
            continue
        yield path, {}
        for name in getattr(module, "__all__", ()):
            if hasattr(module, name):
                yield f"{path}.{name}", {}
        for name, value in survey.callables(module).items():
            if not survey.is_ours(value):  # Its signature may change with Python's version.
                yield f"{path}.{name}", {}
            elif inspect.isclass(value):
                yield from _class(f"{path}.{name}", value, public)
            else:
                yield f"{path}.{name}", {"parameters": signature(value)}


def _class(path, cls, public):
    ours = [base for base in cls.__mro__ if survey.is_ours(base)]
    facts = {}
    constructor = next(vars(base)["__init__"] for base in cls.__mro__ if "__init__" in vars(base))
    is_constructed_by_users = not survey.is_made_by_the_runtime(path.rpartition(".")[2])
    if is_constructed_by_users and any(vars(base).get("__init__") is constructor for base in ours):
        facts["parameters"] = signature(constructor)[1:]
    yield path, facts
    for base in cls.__mro__[1:-1]:
        if base in public or base.__module__ == "builtins":
            yield f"{path} is a {base.__name__}", {}
    for name in sorted({name for base in ours for name in _names_in(base)}):
        if not name.startswith("_") or name in _UNDERSCORED:
            yield f"{path}:{name}", _member(cls, name)


def _names_in(cls):
    """The attributes of the class, and those that it declares or sets for its instances."""
    yield from vars(cls)
    yield from inspect.get_annotations(cls)
    for method in filter(inspect.isfunction, vars(cls).values()):
        if not Path(method.__code__.co_filename).is_relative_to(Path(localray.__file__).parent):
            continue  # A dataclass or an enum has generated it.
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(method)))):
            match node:
                case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                    yield node.attr


def _member(cls, name):
    static = inspect.getattr_static(cls, name, None)
    if isinstance(static, classmethod | staticmethod):
        return {"needs_instance": False, "parameters": signature(getattr(cls, name))}
    if inspect.isfunction(static) and survey.is_ours(static):
        return {"parameters": signature(static)[1:]}
    if name.isupper() and hasattr(cls, name):
        return {"value": _plain(getattr(cls, name))}
    return {}  # An attribute, which may become a property or the other way round.


def _plain(value):
    """The text of a plain value. Any other, such as a sentinel, reads "..."."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_plain, value))}]"
    return repr(value) if isinstance(value, int | float | str | bytes | None) else "..."


def _plugin(module):
    options = []
    group = SimpleNamespace(addoption=lambda *flags, **how: options.append((flags, how)))
    module.pytest_addoption(SimpleNamespace(getgroup=lambda *_: group, addini=lambda *_, **__: 0))
    for flags, how in options:
        for flag in flags:
            yield f"pytest {flag}", {"action": how.get("action", "store")}
    for name, value in vars(module).items():
        if marker := getfixturemarker(value):
            yield f"pytest fixture {marker.name or name}", {"scope": marker.scope}


def _command(path, command):
    context = click.Context(command, **command.context_settings)
    parameters = command.get_params(context)
    required = [each.opts[0] for each in parameters if each.required]
    yield f"$ {path}", {"required": sorted(required)}
    arguments = [each for each in parameters if isinstance(each, click.Argument)]
    for each in parameters:
        facts = {"nargs": each.nargs, "multiple": each.multiple, "type": each.type.name}
        if each in arguments:
            names = [f"<argument {arguments.index(each) + 1}>"]
        else:
            names, facts["is_flag"] = [*each.opts, *each.secondary_opts], each.is_flag
        # Versions of click differ in how they say that there is no default.
        has_default = each.default is not False and _plain(each.default) != "UNSET"
        facts["default"] = _plain(each.default if has_default else None)
        for name in names:
            yield f"$ {path} {name}", facts
            for choice in getattr(each.type, "choices", ()):
                yield f"$ {path} {name} {choice}", {}
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            yield from _command(f"{path} {name}", command.get_command(context, name))


if __name__ == "__main__":
    rows = (f"{json.dumps(name)}: {json.dumps(facts)}" for name, facts in describe().items())
    print("{", ",\n".join(sorted(rows)), "}", sep="\n")
