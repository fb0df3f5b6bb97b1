"""The Dataset: a plan that runs when its rows are asked for."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn

from localray.data import optimizer
from localray.data.checks import outside
from localray.data.context import DataContext
from localray.data.io.methods import WriteMethods
from localray.data.iterator import IterationMethods
from localray.data.methods.splits import SplitMethods
from localray.data.methods.transforms import TransformMethods
from localray.data.nodes import Apply
from localray.data.plan import Node, preview
from localray.data.relational.methods import RelationalMethods
from localray.data.schema import Schema as Schema
from localray.data.schema import described
from localray.data.sources import Stored

_MOST_FOOTERS = 32  # That a repr reads, to count the rows.


class Dataset(TransformMethods, RelationalMethods, SplitMethods, WriteMethods, IterationMethods):
    """Rows in order, computed anew for each use unless `materialize` has kept them.

    >>> range(100).filter(lambda row: row["id"] % 2).take(2)
    [{'id': 1}, {'id': 3}]
    """

    __module__ = "localray.data"

    def __new__(cls, node: Any = None, context: DataContext | None = None) -> Dataset:
        return super().__new__(MaterializedDataset if isinstance(node, Stored) else cls)

    def __init__(self, node: Node, context: DataContext | None = None) -> None:
        self._node = node
        self._context = (context or DataContext.get_current()).copy()

    @property
    def context(self) -> DataContext:
        """Its own settings, which the Datasets that are made from it copy."""
        return self._context

    @property
    def name(self) -> str | None:
        """What `set_name` has set."""
        return self._name

    def set_name(self, name: str | None) -> None:
        """Name it, and the Datasets that are made from it."""
        self._name = name

    def __repr__(self) -> str:
        """It runs no step, so after a function it shows the columns that go in."""
        lines = list(optimizer.node_lines(self._node)) if self._node.inputs else []
        node, label = self._node, "schema"
        try:
            schema = self._seen_schema or preview(node)
            rows = node.num_rows() if len(node.input_files()) <= _MOST_FOOTERS else None
            while schema is None and len(node.inputs) == 1:
                node, label = node.inputs[0], "input_schema"
                schema = preview(node)
        except Exception:  # A repr must not fail over a file that is gone. A run will report it.
            schema = rows = None
        facts: dict[str, object] = {"name": self._name} if self._name else {}
        if isinstance(self._node, Stored):
            facts["num_blocks"] = self._node.num_blocks()
        facts["num_rows"] = "?" if rows is None else rows
        if schema is None:
            facts["schema"] = "Unknown schema"
        else:
            facts[label] = f"{{{', '.join(map(': '.join, described(schema).items()))}}}"
        summary = ", ".join(f"{name}={value}" for name, value in facts.items())
        return "\n".join([f"{type(self).__name__}({summary})", *lines])

    def __iter__(self) -> NoReturn:
        raise TypeError("A Dataset is not iterable. Use iter_rows() or iter_batches().")

    def __getstate__(self) -> dict[str, Any]:
        """What a run has found stays behind, so that running a Dataset never changes its pickle."""
        return {"_node": self._node, "_context": self._context, "_name": self._name}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_source" not in state:
            vars(self).update(state)
            return
        source = state["_source"]  # The first release stored a source and steps.
        Dataset.__init__(self, source if isinstance(source, Node) else source.to_node())
        for step in state["_steps"]:
            self._node = Apply(self._node, step)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name.startswith("_"):
                raise AttributeError(f"'Dataset' object has no attribute {name!r}")
            raise AttributeError(outside(f"Dataset.{name}"))

    def _derive(self, node: Node) -> Dataset:
        derived = Dataset(node, self._context)
        derived._name = self._name
        return derived


class MaterializedDataset(Dataset):
    """A Dataset whose blocks are in the object store."""
