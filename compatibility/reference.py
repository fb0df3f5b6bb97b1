"""Makes docs/reference/api.md from the docstrings."""

import inspect
import re

from compatibility import survey

MODULES = sorted([*(f"local{m}" for m in survey.MODULES), "localray.compat", "localray.testing"])

INTRODUCTION = """\
# API reference

<!-- Made by `python3 dev.py --with test -m compatibility.pages`. Do not edit. -->

Every public function and class, with its docstring. [Getting started](../getting-started.md) shows
how they fit together. A name that several modules offer is described once."""


def page():
    sections = contents()
    index = "\n".join(f"- [{module}](#{module.replace('.', '')})" for module in sections)
    parts = [INTRODUCTION, index]
    homes = _homes(sections)
    for module, values in sections.items():
        parts.append(f"## {module}")
        again, entries = [], []
        for name, value in values.items():
            if homes[value] == f"{module}.{name}":
                entries += _entry(name, value, homes)
            else:
                again.append(f"- `{name}` is `{homes[value]}`.")
        parts += ["\n".join(again), *entries]
    return "\n\n".join(filter(None, parts)) + "\n"


def contents():
    """The public functions and classes of each module."""
    modules = {path: survey.load(path) for path in MODULES}
    return {
        path: dict(sorted(survey.callables(module).items(), key=lambda item: item[0].lower()))
        for path, module in modules.items()
        if module
    }


def docstring(value):
    text = inspect.cleandoc(value.__doc__ or "")
    is_generated = re.fullmatch(r"\w+\(.*\)", text)  # By a dataclass or a named tuple.
    return "" if is_generated else text


def _homes(sections):
    """The one name under which each value is described: its own, in the shallowest module."""
    homes = {}
    for module in sorted(sections, key=lambda path: (path == "localray.train", path.count("."))):
        for name, value in sorted(sections[module].items(), key=lambda i: i[0] != i[1].__name__):
            foreign = f"{value.__module__}.{value.__name__}"
            homes.setdefault(value, f"{module}.{name}" if survey.is_ours(value) else foreign)
    return homes


def _entry(name, value, documented):
    yield f"### `{name}`"
    if not inspect.isclass(value):
        yield _signature(name, value)
        yield _markdown(docstring(value))
        return
    bases = [base for base in value.__mro__[1:] if base in documented]
    if inspect.isfunction(value.__init__) and survey.is_ours(_definer(value, "__init__")):
        yield "" if survey.is_made_by_the_runtime(name) else _signature(name, value)
    yield _markdown(docstring(value))
    yield "".join(f"A subclass of `{base.__name__}`." for base in bases[:1])
    yield "\n".join(
        _member(member, attribute)
        for member, attribute in sorted(survey.members(value).items())
        if inspect.isroutine(attribute) or isinstance(attribute, property)
        if _adds_to(bases, member, attribute)
    )


def _adds_to(bases, name, attribute):
    """False if a base class's entry says all that there is to say of this member."""
    inherited = [getattr(base, name) for base in bases if hasattr(base, name)]
    return not inherited or docstring(attribute) not in ("", *map(docstring, inherited))


def _definer(cls, name):
    return next(base for base in cls.__mro__ if name in vars(base))


def _member(name, attribute):
    heading = name if isinstance(attribute, property) else _call(name, attribute)
    text = " ".join(docstring(attribute).split())
    return f"- `{heading}`{': ' if text else ''}{text}"


def _signature(name, value):
    return f"`{_call(name, value)}`"


def _call(name, value):
    return f"{name}({', '.join(survey.parameters(value) or ())})"


def _markdown(text):
    paragraphs = text.split("\n\n")
    return "\n\n".join(f"```pycon\n{p}\n```" if p.startswith(">>>") else p for p in paragraphs)
