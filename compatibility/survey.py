"""Lists the public names of Ray or of localray, with their parameters and defaults.

Run where Ray and Dask are installed, it writes ray-names.json and ray-surface.json beside itself,
and the table localray/core/homes.py.
"""

import contextlib
import enum
import importlib
import importlib.util
import inspect
import json
import re
import sys
import textwrap
from collections import defaultdict
from pathlib import Path

HERE = Path(__file__).parent

MODULES = [
    "ray",
    "ray.actor",
    "ray.air",
    "ray.air.session",
    "ray.autoscaler.sdk",
    "ray.cluster_utils",
    "ray.dag",
    "ray.data",
    "ray.data.aggregate",
    "ray.data.block",
    "ray.data.expressions",
    "ray.data.grouped_data",
    "ray.data.preprocessors",
    "ray.exceptions",
    "ray.experimental",
    "ray.experimental.internal_kv",
    "ray.experimental.tqdm_ray",
    "ray.job_config",
    "ray.job_submission",
    "ray.remote_function",
    "ray.runtime_context",
    "ray.runtime_env",
    "ray.train",
    "ray.train.backend",
    "ray.train.collective",
    "ray.train.torch",
    "ray.tune",
    "ray.tune.integration.ray_train",
    "ray.tune.logger",
    "ray.tune.schedulers",
    "ray.tune.search",
    "ray.tune.search.bayesopt",
    "ray.tune.search.hyperopt",
    "ray.tune.search.nevergrad",
    "ray.tune.search.optuna",
    "ray.tune.search.sample",
    "ray.tune.search.variant_generator",
    "ray.tune.stopper",
    "ray.tune.utils",
    "ray.util",
    "ray.util.annotations",
    "ray.util.collective",
    "ray.util.collective.types",
    "ray.util.dask",
    "ray.util.joblib",
    "ray.util.multiprocessing",
    "ray.util.pdb",
    "ray.util.placement_group",
    "ray.util.queue",
    "ray.util.scheduling_strategies",
    "ray.util.state",
]
# Packages that gather names from the modules below them. Only those modules are looked up.
_GATHERERS = [
    "ray.data.datasource",
    "ray.tune.analysis",
    "ray.tune.experiment",
    "ray.tune.trainable",
]
# Names that libraries take from these modules, although Ray defines or lists them elsewhere.
_BORROWED = {
    "ray.tune.search.repeater": "TRIAL_INDEX",
    "ray.tune.utils.util": "deep_update flatten_dict merge_dicts unflatten_dict unflattened_lookup",
}
_MADE_BY_THE_RUNTIME = re.compile(
    r"Actor(Class|Handle|Method)|RemoteFunction|RuntimeContext|(Dynamic)?ObjectRefGenerator|Dataset"
    r"|(Class|ClassMethod|DAG|Function|InputAttribute)Node|\w+Expr|GroupedData"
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
    parent, _, name = path.rpartition(".")
    if parent and not load(parent):
        return None
    if path in sys.modules or importlib.util.find_spec(path):
        return importlib.import_module(path)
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


def homes():
    """Maps each of Ray's public names to the other modules that define it or hand it on."""
    modules = {path: load(path) for path in sorted([*MODULES, *_GATHERERS])}
    found = {}
    for path, module in modules.items():
        for name, value in callables(module).items():
            others = {*_definers(value), *(each for each in modules if each.startswith(f"{path}."))}
            # Some names come from afar, such as those of `ray.train` that are Tune's.
            near = (each for each in others if each.startswith((f"{path}.", "ray._")))
            holders = [each for each in near if vars(load(each)).get(name) is value]
            if holders and getattr(value, "__module__", "").startswith("ray"):
                found[f"{path}.{name}"] = sorted(holders)
    for holder, names in _BORROWED.items():
        for name in (name for name in names.split() if hasattr(load(holder), name)):
            found.setdefault(f"{holder.rpartition('.')[0]}.{name}", []).append(holder)
    return found


def _definers(value):
    """Ray overwrites some `__module__`s, but a function's globals still tell where it was made."""
    yield getattr(value, "__module__", None) or ""
    for function in vars(value).values() if inspect.isclass(value) else [value]:
        if inspect.isfunction(function := inspect.unwrap(function)):
            yield function.__globals__.get("__name__", "")


def arguments():
    """The keywords of Ray's `init`, the flags of its `start`, and the options of its calls."""
    import ray
    from ray._common import ray_option_utils
    from ray.scripts import scripts

    named = [name for name in inspect.signature(ray.init).parameters if name != "kwargs"]
    hidden = re.findall(r'kwargs\.pop\(\s*"(\w+)"', inspect.getsource(ray.init))
    of_methods = inspect.signature(ray.actor.ActorMethod._remote).parameters
    return {
        "init": sorted({*named, *hidden}),
        "start": sorted(flag for option in scripts.start.params for flag in option.opts),
        "task": sorted(ray_option_utils.task_options),
        "actor": sorted(ray_option_utils.actor_options),
        "method": sorted(of_methods.keys() - {"self", "args", "kwargs"}),
    }


def _table_of_homes(found):
    tops = {path.split(".")[1] for path in [*MODULES, *_GATHERERS] if path != "ray"}
    names = defaultdict(set)
    for path, holders in found.items():
        for holder in (each for each in holders if each.split(".")[1] in tops):
            names[holder.removeprefix("ray.")].add(path.rpartition(".")[2])
    yield '"""Modules of Ray\'s, and the names that each shares with a package above it.\n'
    yield "Made by compatibility/survey.py. Do not edit. `lazy.py` serves those that localray has."
    yield '"""\n\nHOMES = {'
    for holder, held in sorted(names.items()):
        text = " ".join(sorted(held))
        if len(row := f'    "{holder}": "{text}",') > 100:
            lines = textwrap.wrap(text, 90, drop_whitespace=False)
            row = "\n".join(
                [f'    "{holder}": (', *(f'        "{line}"' for line in lines), "    ),"]
            )
        yield row
    yield "}"


def _json(mapping):
    """With a line for each key, so that a new version of Ray makes a readable diff."""
    rows = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in mapping.items())
    return "{\n" + ",\n".join(rows) + "\n}"


if __name__ == "__main__":
    found = homes()
    surface = f'{{"arguments": {_json(arguments())},\n"homes": {_json(found)}}}'
    (HERE / "ray-names.json").write_text(_json(survey("ray")) + "\n")
    (HERE / "ray-surface.json").write_text(surface + "\n")
    (HERE.parent / "localray/core/homes.py").write_text("\n".join(_table_of_homes(found)) + "\n")
