"""Remembers how stored results were made, and makes them again when control asks.

A recipe keeps its task's specification and the inputs that nothing could remake. For the other
inputs it keeps only their recipes, so lineage never holds a value that can be recomputed.

All of this runs on the reactor's thread.
"""

from __future__ import annotations

import itertools
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec

from localray.client.refs import Entry
from localray.client.tasks import Task
from localray.rpc.messages import Origin, Recover, Resolve, Whereabouts
from localray.rpc.reactor import Finalizer
from localray.rpc.values import Failure, blob_of, contents, inline_size

if TYPE_CHECKING:
    from localray.client.client import Client

_OVERHEAD = 500  # Bytes that a recipe takes besides its arguments.
_NO_RETRIES = "Its task has been run as often as max_retries allows."
_EVICTED = "The record of its task was dropped, to stay within max_lineage_bytes."


class Recipe:
    def __init__(self, task: Task, sources: list[Entry | tuple[Recipe, int]]) -> None:
        self.task: Task | None = task  # A model to copy, with no inputs or results.
        self.sources = sources
        self.ids: list[bytes] = []
        self.results: list[weakref.ref[Entry]] = []  # Of its latest run.
        self.blobs: dict[bytes, int] = {}  # Those that control still knows, and their positions.
        self.finalizer: Finalizer | None = None


class Lineage:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._config = client.context.config
        self._recipes: dict[bytes, Recipe] = {}  # By blob.
        self._sizes: dict[int, tuple[weakref.ref[Recipe], int]] = {}  # Oldest first.
        self._size = 0
        self._numbers = itertools.count()

    def on_finished(self, task: Task) -> None:
        """Call while the task still has its inputs."""
        stored = {b.id: i for i, entry in enumerate(task.results) if (b := blob_of(entry.value))}
        recipe: Recipe | None = task.recipe
        if stored and not recipe and task.plan.retries and self._config.lineage_pinning_enabled:
            recipe = self._record(task)
        if recipe and recipe.task:
            recipe.task.retries, recipe.task.attempt = task.retries, task.attempt
        for blob, index in stored.items():
            if recipe:
                self._recipes[blob], recipe.blobs[blob] = recipe, index
            self._client.control.send(Origin(blob, task.results[index].id, task.site, bool(recipe)))

    def kept(self) -> list[tuple[Task, tuple[Entry, ...]]]:
        """Each task that could be run again, and the inputs that are kept for that."""
        recipes = (reference() for reference, _ in self._sizes.values())
        return [
            (recipe.task, tuple(source for source in recipe.sources if isinstance(source, Entry)))
            for recipe in recipes
            if recipe and recipe.task
        ]

    def forget(self, blob: bytes) -> None:
        if recipe := self._recipes.pop(blob, None):
            del recipe.blobs[blob]

    def rebuild(self, blob: bytes) -> None:
        recipe = self._recipes[blob]
        index = recipe.blobs[blob]
        latest = recipe.results[index]()
        runs: list[tuple[Recipe, list[Entry]]] = []
        if latest is None or blob in contents(latest.value) or isinstance(latest.value, Failure):
            latest = self._plan_run(recipe, runs)[index]
        self._replace_with(latest, blob, even_by_failure=True)
        for needed, results in runs:  # It grows as we go: chains are too deep for recursion.
            inputs = tuple(self._supply(source, runs) for source in needed.sources)
            self._run(needed, inputs, results)

    def recover(self, entry: Entry, then: Callable[[Entry], object]) -> None:
        """For an entry whose blob was on a dead node: find a copy, or take its replacement."""
        blob = blob_of(entry.value)
        assert blob

        def on_answer(found: Whereabouts) -> None:
            if found.replacement is None:
                blob.node = found.nodes[0]
            elif blob_of(entry.value) is blob:
                entry.keeps += tuple(map(self._client.objects.adopt, contents(found.replacement)))
                entry.value = found.replacement
            then(entry)

        self._client.request(Recover(blob.id), on_answer)

    def _record(self, task: Task) -> Recipe:
        sources: list[Entry | tuple[Recipe, int]] = []
        size = _OVERHEAD + inline_size(task.call.args)
        for entry in task.inputs:
            blob = blob_of(entry.value)
            if blob and (parent := self._recipes.get(blob.id)):
                sources.append((parent, parent.blobs[blob.id]))
            else:
                sources.append(entry)
                size += inline_size(entry.value)
        call = msgspec.structs.replace(task.call, inputs=())
        recipe = Recipe(msgspec.structs.replace(task, call=call, inputs=(), results=[]), sources)
        recipe.ids = [entry.id for entry in task.results]
        recipe.results = [weakref.ref(entry) for entry in task.results]

        number = next(self._numbers)
        recipe.finalizer = Finalizer(self._client.reactor, self._discount, number)
        self._sizes[number] = (weakref.ref(recipe), size)
        self._size += size
        while self._size > self._config.max_lineage_bytes:
            oldest = next(iter(self._sizes))
            if evicted := self._sizes[oldest][0]():
                evicted.task, evicted.sources = None, []
            self._discount(oldest)
        return recipe

    def _discount(self, number: int) -> None:
        self._size -= self._sizes.pop(number, (None, 0))[1]

    def _supply(
        self, source: Entry | tuple[Recipe, int], runs: list[tuple[Recipe, list[Entry]]]
    ) -> Entry:
        if isinstance(source, Entry):
            return source
        recipe, index = source
        return recipe.results[index]() or self._plan_run(recipe, runs)[index]

    def _plan_run(self, recipe: Recipe, runs: list[tuple[Recipe, list[Entry]]]) -> list[Entry]:
        results = [Entry(id, self._client) for id in recipe.ids]
        recipe.results = [weakref.ref(entry) for entry in results]
        for blob, index in recipe.blobs.items():  # Its other results were probably lost too.
            self._replace_with(results[index], blob, even_by_failure=False)
        runs.append((recipe, results))
        return results

    def _run(self, recipe: Recipe, inputs: tuple[Entry, ...], results: list[Entry]) -> None:
        model = recipe.task
        if model is None or not model.retries:
            failure = Failure("ObjectReconstructionFailedError", _NO_RETRIES if model else _EVICTED)
            for entry in results:
                self._client.objects.resolve(entry, failure)
            return
        task = Task(
            call=msgspec.structs.replace(model.call),
            plan=model.plan,
            route=model.plan.route,
            results=results,
            inputs=inputs,
            keeps=model.keeps,
            retries=model.retries - (model.retries > 0),
            parent=None,
            submitted=time.time(),
            attempt=model.attempt + 1,
            site=model.site,
            recipe=recipe,
        )
        self._client.tasks.admit(task)

    def _replace_with(self, entry: Entry, blob: bytes, *, even_by_failure: bool) -> None:
        """Control ignores a replacement for a blob that still has a copy."""

        def send(entry: Entry) -> None:
            assert entry.value is not None
            if blob in self._recipes and (even_by_failure or not isinstance(entry.value, Failure)):
                self._client.objects.mark_read(entry)
                self._client.control.send(Resolve(blob, entry.value))

        if entry.value is None:
            entry.watchers.append(send)
        else:
            send(entry)
