"""Makes docs/reference/compatibility.md, by comparing localray with the recorded names of Ray."""

import inspect
import json
import re
from collections import defaultdict
from pathlib import Path

from compatibility import survey
from compatibility.libraries import LIBRARIES
from localray.compat.alias import RAY_VERSION

HERE = Path(__file__).parent

PAGE = """\
# Compatibility

<!-- Made by `python3 dev.py --with test -m compatibility.pages`. Do not edit. -->

What localray has of Ray {version}. [Differences from Ray](differences.md) says where a name that
both have behaves otherwise.

## Libraries that were tried

Each program ran unchanged on Ray {version}. Then Ray was uninstalled, and the program ran again
under [the installed alias](alias.md#for-a-whole-environment). Each checks its job's result.
Where an extra requires another version of Ray, it was left out: `--as-version` satisfies it.

| Library | Version | Program | On Ray | On localray | Remarks |
|---|---|---|---|---|---|
{libraries}

`python3 dev.py --with test -m compatibility` installs the libraries with uv, runs the programs and
records the outcomes. [libraries.py](../../compatibility/libraries.py) has the older versions of
their dependencies that some need. Set `UV_TORCH_BACKEND=cpu` to spare a CUDA build of torch.

## Functions and classes

The public names of a module are those in its `__all__`, or else those that it defines. For the
rest of Ray, see [what is outside localray](differences.md#outside-localray).

| Module | Count | localray has | localray lacks |
|---|---|---|---|
{modules}

## Members that are lacking

Of the classes above. Every other public method and property of Ray's is there.

| Class | Lacks |
|---|---|
{members}

## Parameters that are lacking

Of the functions, classes and methods above. Left out are those whose names start with `_`, the
constructors that only the runtime calls, and whatever takes `**options`, which it checks itself.

| Callable | Lacks |
|---|---|
{parameters}
"""


def page():
    rays = json.loads((HERE / "ray-names.json").read_text())
    ours = survey.survey("localray")
    return PAGE.format(
        version=RAY_VERSION,
        libraries=_rows(_libraries()),
        modules=_rows(_modules(rays, ours)),
        members=_rows(_grouped(_lacking_members(rays, ours))),
        parameters=_rows(_grouped(_lacking_parameters(rays, ours))),
    )


def _libraries():
    words = {True: "passes", False: "**fails**", None: "not run"}
    for name, run in json.loads((HERE / "tried.json").read_text()).items():
        program = f"[with_{name}.py](../../compatibility/programs/with_{name}.py)"
        outcomes, library = [words[run.get(e)] for e in ("ray", "localray")], LIBRARIES[name]
        yield library.distribution, run["version"], program, *outcomes, library.remark


def _modules(rays, ours):
    for module in survey.MODULES:
        names = [p for p in rays if ":" not in p and p.rpartition(".")[0] == module]
        had = [path.rpartition(".")[2] for path in names if path in ours]
        lacking = [path.rpartition(".")[2] for path in names if path not in ours]
        if names:
            yield f"`{module}`", f"{len(had)} of {len(names)}", _code(had), _code(lacking)


def _lacking_members(rays, ours):
    lacking = defaultdict(list)
    for path in rays:
        owner, _, member = path.partition(":")
        is_absent = member and not member.isupper() and owner in ours and path not in ours
        if is_absent and member not in _instance_attributes(owner):
            lacking[owner].append(member)
    return lacking


def _instance_attributes(path):
    """What Ray has as a property, localray may have as a field that the class does not show."""
    module, _, name = path.rpartition(".")
    names = set()
    for base in getattr(survey.load(f"local{module}"), name).__mro__:
        if base.__module__.startswith("localray"):
            names.update(getattr(base, "__dataclass_fields__", ()))
            if inspect.isfunction(init := vars(base).get("__init__")):
                names.update(re.findall(r"self\.(\w+)(?:: .*?)? = ", _source(init)))
    return names


def _source(function):
    try:
        return inspect.getsource(function)
    except OSError:  # A dataclass has generated it.
        return ""


def _lacking_parameters(rays, ours):
    lacking = {}
    for path, listed in rays.items():
        own = ours.get(path)
        if not listed or own is None or survey.is_made_by_the_runtime(path.split(".")[-1]):
            continue
        taken = {parameter.partition("=")[0] for parameter in own}
        names = [parameter.partition("=")[0] for parameter in listed]
        absent = [name for name in names if name not in taken and name[0] not in "*_"]
        if absent and not any(name.startswith("**") for name in taken):
            lacking[path] = absent
    return lacking


def _grouped(lacking):
    """One row for all that lack the same."""
    groups = defaultdict(list)
    for path, names in lacking.items():
        groups[_code(names)].append(path.removeprefix("ray.").replace(":", "."))
    return [(_code(paths), names) for names, paths in groups.items()]


def _code(names):
    return " ".join(f"`{name}`" for name in names)


def _rows(rows):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in rows)
