"""No module imports itself through others, not even lazily or for a type checker."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parent.parent
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "localray").rglob("*.py")
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in MODULES else node.module


def test_there_is_no_import_circle():
    graph = {
        name: MODULES.keys() & set(imports_of(path)) - {name} for name, path in MODULES.items()
    }

    order = list(TopologicalSorter(graph).static_order())  # Its error lists the circle.

    assert order.index("localray.client.refs") < order.index("localray.client.client")
