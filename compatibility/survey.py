"""Lists the public names of Ray or of localray, with their parameters and defaults.

python compatibility/survey.py > compatibility/ray-names.json     # Where Ray is installed.
"""

import contextlib
import enum
import importlib
import importlib.util
import inspect
import json
import re
import sys

MODULES = [
    "ray",
    "ray.actor",
    "ray.cluster_utils",
    "ray.dag",
    "ray.data",
    "ray.exceptions",
    "ray.experimental",
    "ray.experimental.internal_kv",
    "ray.experimental.tqdm_ray",
    "ray.job_config",
    "ray.remote_function",
    "ray.runtime_context",
    "ray.runtime_env",
    "ray.train",
    "ray.tune",
    "ray.tune.logger",
    "ray.tune.schedulers",
    "ray.tune.search",
    "ray.tune.search.optuna",
    "ray.tune.search.sample",
    "ray.tune.stopper",
    "ray.util",
    "ray.util.dask",
    "ray.util.joblib",
    "ray.util.multiprocessing",
    "ray.util.pdb",
    "ray.util.placement_group",
    "ray.util.queue",
    "ray.util.scheduling_strategies",
    "ray.util.state",
]
_MADE_BY_THE_RUNTIME = re.compile(
    r"Actor(Class|Handle|Method)|RemoteFunction|RuntimeContext|(Dynamic)?ObjectRefGenerator|Dataset"
    r"|(Class|ClassMethod|DAG|Function|InputAttribute)Node"
)


def survey(package):
    """Maps each name, as Ray spells it, to its parameters, or to None if they cannot be read."""
    names = {}
    for path in MODULES:
        module = load(package + path.removeprefix("ray"))
        for name, value in callables(module).items() if module else ():
            names[f"{path}.{name}"] = parameters(value)
            for member, attribute in members(value).items() if inspect.isclass(value) else ():
                names[f"{path}.{name}:{member}"] = parameters(attribute)
    return dict(sorted(names.items()))


def load(path):
    """None if there is no such module. One that needs a package which is missing is an error."""
    if importlib.util.find_spec(path):
        return importlib.import_module(path)
    parent, _, name = path.rpartition(".")
    return getattr(sys.modules[parent], name, None)  # Ray's `util.pdb` is only an attribute.


def callables(module):
    """Its public functions and classes."""
    defined = [
        name
        for name, value in vars(module).items()
        if getattr(value, "__module__", None) == module.__name__
        and (not name.startswith("_") or name.startswith("_internal_kv_"))
    ]
    values = {}
    for name in getattr(module, "__all__", defined):
        # Ray lists some modules that it has removed, or that need other packages.
        with contextlib.suppress(ImportError, RuntimeError, AttributeError):
            values[name] = getattr(module, name)
    return {name: value for name, value in values.items() if callable(value)}


def is_ours(value):
    return value.__module__.partition(".")[0] in ("ray", "localray")


def is_made_by_the_runtime(name):
    """Whether this is a public class whose constructor is not."""
    return bool(_MADE_BY_THE_RUNTIME.fullmatch(name))


def members(cls):
    """Its methods and properties, less those that it has from the standard library."""
    return {
        name: getattr(cls, name, None)
        for base in cls.__mro__
        if is_ours(base)
        for name in vars(base)
        if not name.startswith("_")
    }


def parameters(value):
    """Such as `["refs", "*", "timeout=None"]`. A default that is no plain value reads `...`."""
    if isinstance(value, enum.EnumMeta):
        return None  # Its parameters are Python's, and change with its version.
    if isinstance(value, type) and parameters(value.__new__) == ["cls", "*args", "**kwargs"]:
        # Whether such a `__new__` hides an inherited `__init__` depends on Python's version.
        return [] if value.__init__ is object.__init__ else parameters(value.__init__)
    try:
        signature = inspect.signature(value)
    except (TypeError, ValueError):
        return None
    listed = []
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(p[0] == "*" for p in listed):
            listed.append("*")
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        default = "" if parameter.default is parameter.empty else f"={_plain(parameter.default)}"
        if parameter.name != "self":
            listed.append(f"{stars}{parameter.name}{default}")
    return listed


def _plain(default):
    is_plain = default is None or isinstance(default, int | float | str | bytes | tuple)
    return repr(default) if is_plain and not isinstance(default, enum.Enum) else "..."


if __name__ == "__main__":
    rows = (f"{json.dumps(name)}: {json.dumps(listed)}" for name, listed in survey("ray").items())
    print("{", ",\n".join(rows), "}", sep="\n")
