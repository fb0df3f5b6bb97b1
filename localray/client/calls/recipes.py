"""Remembers how stored results were made, within `max_lineage_bytes`. On the reactor's thread.

A recipe keeps its task's specification and the inputs that nothing could remake. For the other
inputs it keeps only their recipes, so lineage never holds an input that can be recomputed.
"""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Iterator

from msgspec.structs import replace

from localray.client.calls.generator_items import GeneratorItems
from localray.client.calls.retention import Retained, Retention
from localray.client.calls.task import CallTemplate, Task
from localray.client.control import ControlClient
from localray.client.objects.table import ObjectTable
from localray.client.refs import Entry
from localray.protocol.values import blob_of, inline_size
from localray.transport.reactor import Finalizer

_OVERHEAD, _INPUT_OVERHEAD = 3000, 120  # Bytes that a recipe takes besides its arguments.
_WORTH_A_TWIN = 2000  # Bytes. What is smaller, and holds nothing, counts at once for each recipe.


class Recipe:
    """It lives while one of its blobs does, or a recipe that has it as a source."""

    def __init__(self, task: Task) -> None:
        self.task: Task | None = None  # A model to copy, with no inputs or results.
        self.sources: list[Entry | tuple[Recipe, int]] = []
        self.id = task.call.id
        self.returns = task.template.returns
        self.is_generator = task.template.streams
        # Those of its latest runs, by position.
        self.results: weakref.WeakValueDictionary[int, Entry] = weakref.WeakValueDictionary()
        self.streams: list[weakref.ref[GeneratorItems]] = []
        self.blobs: dict[int, list[bytes]] = {}  # Those that control still knows, by position.
        self.dependents: dict[_Account, None] = {}  # Of the recipes that have it as a source.
        self.finalizer: Finalizer | None = None

    def can_run(self) -> bool:
        return self.task is not None and self.task.retries != 0

    def children(self) -> Iterator[Recipe]:
        return filter(None, [account.recipe() for account in self.dependents])


class _Account:
    """What must be undone when a recipe is collected or evicted."""

    __slots__ = ("recipe", "size", "retained", "listed_in")

    def __init__(self, recipe: Recipe, size: int) -> None:
        self.recipe = weakref.ref(recipe)
        self.size = size
        self.retained: list[Retained] = []
        self.listed_in: list[dict[_Account, None]] = []  # The `dependents` of its sources.


class Recipes:
    def __init__(self, control: ControlClient, objects: ObjectTable, budget: int) -> None:
        self.by_blob: dict[bytes, tuple[Recipe, int]] = {}  # With the position of the result.
        self._reactor = control.reactor
        self._budget = budget
        self._retention = Retention(control, objects, self._on_counted)
        self._accounts: OrderedDict[_Account, None] = OrderedDict()  # Oldest first.
        self._size = 0

    def __iter__(self) -> Iterator[Recipe]:
        return filter(None, [account.recipe() for account in self._accounts])

    def add_blob(self, blob: bytes, recipe: Recipe, index: int) -> None:
        self.by_blob[blob] = recipe, index
        recipe.blobs.setdefault(index, []).append(blob)

    def forget_blob(self, blob: bytes) -> None:
        if origin := self.by_blob.pop(blob, None):
            recipe, index = origin
            recipe.blobs[index].remove(blob)
            if not recipe.blobs[index]:
                del recipe.blobs[index]

    def record(self, task: Task) -> Recipe:
        """Call while the task still has its inputs."""
        recipe = Recipe(task)
        account = _Account(recipe, _OVERHEAD + inline_size(task.call.args))
        recipe.sources = [self._source_for(entry, account) for entry in task.inputs]
        recipe.task = self._model_of(task, account)
        if task.stream:
            recipe.streams.append(weakref.ref(task.stream))
        else:
            recipe.results.update(enumerate(task.results))
        recipe.finalizer = Finalizer(self._reactor, self._close, account)
        self._accounts[account] = None
        self._size += account.size
        self._keep_to_budget()
        return recipe

    def _source_for(self, entry: Entry, account: _Account) -> Entry | tuple[Recipe, int]:
        account.size += _INPUT_OVERHEAD
        if (blob := blob_of(entry.value)) and (origin := self.by_blob.get(blob.id)):
            origin[0].dependents[account] = None
            account.listed_in.append(origin[0].dependents)
            return origin
        if not entry.keeps and (size := inline_size(entry.value)) < _WORTH_A_TWIN:
            account.size += size
            return entry
        account.retained += self._retention.retain(account, [entry])
        twin: Entry = account.retained[-1].twin
        return twin

    def _model_of(self, task: Task, account: _Account) -> Task:
        template, keeps = self._kept_template(task.template, account), task.keeps
        if keeps:
            retained = self._retention.retain(account, keeps, task.call.args)
            account.retained += retained
            keeps = tuple(item.twin for item in retained)
        return replace(
            task,
            call=replace(task.call, inputs=()),
            template=template,
            keeps=keeps,
            inputs=(),
            results=(),
            parent=None,
            sent_to=None,
            stream=None,
        )

    def _kept_template(self, template: CallTemplate, account: _Account) -> CallTemplate:
        if template.stand_in:
            return replace(template, stand_in=self._kept_template(template.stand_in, account))
        function = template.function
        if function and (function.keeps or function.size >= _WORTH_A_TWIN):
            account.retained += self._retention.retain(account, [function])
            template = replace(template, function=account.retained[-1].twin)
        elif function:
            account.size += function.size
        return template

    def _on_counted(self, item: Retained) -> None:
        if item.size > self._budget:  # Evicting other recipes would not make room for it.
            for account in self._retention.final_users(item):
                assert isinstance(account, _Account)
                self._close(account)
        self._keep_to_budget()

    def _keep_to_budget(self) -> None:
        while self._size + self._retention.size > self._budget:
            self._close(next(iter(self._accounts)))

    def _close(self, account: _Account) -> None:
        if account not in self._accounts:
            return
        del self._accounts[account]
        self._size -= account.size
        self._retention.release(account, account.retained)
        for dependents in account.listed_in:
            dependents.pop(account, None)
        account.retained, account.listed_in = [], []
        if recipe := account.recipe():
            recipe.task, recipe.sources = None, []
