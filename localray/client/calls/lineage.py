"""Remembers how stored results were made, and makes them again when control asks.

A recipe keeps its task's specification and the inputs that nothing could remake. For the other
inputs it keeps only their recipes, so lineage never holds a value that can be recomputed.

A generator's items are its results. The attempt that is under way remakes those that it has yet
to pass. For the others there is a replay: a call of its own, which may run beside the original.

All of this runs on the reactor's thread.
"""

from __future__ import annotations

import itertools
import time
import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple

import msgspec

from localray.client.calls.generator_items import GeneratorItems, Replay
from localray.client.calls.task import CallIds, Task
from localray.client.control import ControlClient
from localray.client.objects.table import ObjectTable
from localray.client.refs import Entry, result_id
from localray.core.config import Config
from localray.protocol.messages import ForgetLineage, Origin, Rebuild, Recover, Resolve, Whereabouts
from localray.protocol.values import Failure, blob_of, contents, inline_size
from localray.transport.reactor import Finalizer

_OVERHEAD = 500  # Bytes that a recipe takes besides its arguments.
_NO_RETRIES = "Its task has been run as often as max_retries allows."
_EVICTED = "The record of its task was dropped, to stay within max_lineage_bytes."


class Recipe:
    def __init__(self, task: Task, sources: list[Entry | tuple[Recipe, int]]) -> None:
        self.task: Task | None = task  # A model to copy, with no inputs or results.
        self.sources = sources
        self.id = task.call.id
        self.returns = task.template.returns
        self.is_generator = task.template.streams
        # Those of its latest runs, by position.
        self.results: weakref.WeakValueDictionary[int, Entry] = weakref.WeakValueDictionary()
        self.streams: weakref.WeakSet[GeneratorItems] = weakref.WeakSet()
        self.blobs: dict[bytes, int] = {}  # Those that control still knows, and their positions.
        self.finalizer: Finalizer | None = None


class _Run(NamedTuple):
    recipe: Recipe
    results: list[Entry]
    replay: Replay | None = None


class Lineage:
    def __init__(
        self,
        control: ControlClient,
        objects: ObjectTable,
        ids: CallIds,
        config: Config,
        admit: Callable[[Task], None],
    ) -> None:
        self._control = control
        self._reactor = control.reactor
        self._objects = objects
        self._ids = ids
        self._config = config
        self._admit = admit
        self._recipes: dict[bytes, Recipe] = {}  # By blob.
        self._sizes: dict[int, tuple[weakref.ref[Recipe], int]] = {}  # Oldest first.
        self._size = 0
        self._numbers = itertools.count()
        control.handle(Rebuild, lambda order: self._rebuild(order.blob))
        control.handle(ForgetLineage, lambda order: self._forget(order.blob))

    def on_finished(self, task: Task) -> None:
        """Call while the task still has its inputs."""
        stored = {index: entry for index, entry in enumerate(task.results) if blob_of(entry.value)}
        recipe = self._recipe_for(task) if stored else task.recipe
        if recipe and (model := recipe.task):
            model.retries = min(model.retries, task.retries)
            model.attempt = max(model.attempt, task.attempt)
        for index, entry in stored.items():
            self._register(task, recipe, index, entry)

    def on_yielded(self, task: Task, index: int, entry: Entry) -> None:
        if blob_of(entry.value):
            task.recipe = self._recipe_for(task)
            self._register(task, task.recipe, index, entry)

    def on_rewound(self, task: Task) -> None:
        """A generator starts again. Its stored items may have been lost with the last attempt."""
        if task.stream and task.stream.is_dynamic:
            task.recipe = None  # Nobody has seen its items, so none needs to be made again.
        elif task.recipe and task.stream:
            self._want(task.recipe, task.stream, task.recipe.blobs.values())

    def kept(self) -> list[tuple[Task, tuple[Entry, ...]]]:
        """Each task that could be run again, and the inputs that are kept for that."""
        recipes = (reference() for reference, _ in self._sizes.values())
        return [
            (recipe.task, tuple(source for source in recipe.sources if isinstance(source, Entry)))
            for recipe in recipes
            if recipe and recipe.task
        ]

    def _forget(self, blob: bytes) -> None:
        if recipe := self._recipes.pop(blob, None):
            del recipe.blobs[blob]

    def _rebuild(self, blob: bytes) -> None:
        recipe = self._recipes[blob]
        index = recipe.blobs[blob]
        latest = recipe.results.get(index)
        runs: list[_Run] = []
        if latest is None or blob in contents(latest.value) or isinstance(latest.value, Failure):
            latest = self._remake(recipe, index, runs)
        self._replace_with(latest, blob, even_by_failure=True)
        for run in runs:  # It grows as we go: chains are too deep for recursion.
            self._start(run, tuple(self._supply(source, runs) for source in run.recipe.sources))

    def recover(self, entry: Entry, then: Callable[[Entry], object]) -> None:
        """For an entry whose blob was on a dead node: find a copy, or take its replacement."""
        blob = blob_of(entry.value)
        assert blob

        def on_answer(found: Whereabouts) -> None:
            if found.replacement is None:
                blob.move_to(found.nodes[0])
            elif blob_of(entry.value) is blob:
                entry.keeps += tuple(map(self._objects.adopt, contents(found.replacement)))
                entry.value = found.replacement
            then(entry)

        self._control.request(Recover(blob.id), on_answer)

    def _recipe_for(self, task: Task) -> Recipe | None:
        recipe: Recipe | None = task.recipe
        if recipe is None and task.template.retries and self._config.lineage_pinning_enabled:
            return self._record(task)
        return recipe

    def _register(self, task: Task, recipe: Recipe | None, index: int, entry: Entry) -> None:
        blob = blob_of(entry.value)
        assert blob
        if recipe:
            self._recipes[blob.id], recipe.blobs[blob.id] = recipe, index
            recipe.results[index] = entry
        self._control.send_unhurried(Origin(blob.id, entry.id, task.site, bool(recipe)))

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
        model = msgspec.structs.replace(task, call=call, inputs=(), results=[], stream=None)
        recipe = Recipe(model, sources)
        if task.stream:
            recipe.streams.add(task.stream)
        else:
            recipe.results.update(enumerate(task.results))

        number = next(self._numbers)
        recipe.finalizer = Finalizer(self._reactor, self._discount, number)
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

    def _supply(self, source: Entry | tuple[Recipe, int], runs: list[_Run]) -> Entry:
        if isinstance(source, Entry):
            return source
        recipe, index = source
        return recipe.results.get(index) or self._remake(recipe, index, runs)

    def _remake(self, recipe: Recipe, index: int, runs: list[_Run]) -> Entry:
        """An entry that a run will fill. The run's other results were probably lost too."""
        if not recipe.is_generator:
            results = list(self._expect(recipe, range(recipe.returns)).values())
            runs.append(_Run(recipe, results))
            return results[index]
        if stream := next((stream for stream in recipe.streams if stream.will_pass(index)), None):
            self._want(recipe, stream, [index])
        else:
            stream = Replay(self._control, self._objects, self._ids.for_call())
            recipe.streams.add(stream)
            self._want(recipe, stream, [index, *recipe.blobs.values()])
            runs.append(_Run(recipe, [Entry(result_id(stream.call, 0), self._objects)], stream))
        return stream.wanted[index]

    def _want(self, recipe: Recipe, stream: GeneratorItems, indices: Iterable[int]) -> None:
        stream.wanted |= self._expect(recipe, set(indices) - stream.wanted.keys())

    def _expect(self, recipe: Recipe, indices: Iterable[int]) -> dict[int, Entry]:
        results = {index: Entry(result_id(recipe.id, index), self._objects) for index in indices}
        recipe.results.update(results)
        for blob, index in recipe.blobs.items():
            if index in results:
                self._replace_with(results[index], blob, even_by_failure=False)
        return results

    def _start(self, run: _Run, inputs: tuple[Entry, ...]) -> None:
        recipe, results, replay = run
        model = recipe.task
        if model is None or not model.retries:
            failure = Failure("ObjectReconstructionFailedError", _NO_RETRIES if model else _EVICTED)
            for entry in results:
                self._objects.resolve(entry, failure)
            if replay:
                replay.end(failure)
            return
        model.retries -= model.retries > 0
        call = msgspec.structs.replace(model.call)
        if replay and call.options:
            # It asks for room after its first item, and so learns where to stop.
            call.id = replay.call
            call.options = msgspec.structs.replace(call.options, backpressure=1)
            results[0].watchers.append(self._objects.mark_read)
        task = Task(
            call=call,
            template=model.template,
            route=model.template.route,
            results=tuple(results),
            inputs=inputs,
            keeps=model.keeps,
            retries=model.retries,
            parent=None,
            submitted=time.time(),
            attempt=model.attempt + 1,
            site=model.site,
            recipe=recipe,
            stream=replay,
        )
        self._admit(task)

    def _replace_with(self, entry: Entry, blob: bytes, *, even_by_failure: bool) -> None:
        """Control ignores a replacement for a blob that still has a copy."""

        def send(entry: Entry) -> None:
            assert entry.value is not None
            if blob in self._recipes and (even_by_failure or not isinstance(entry.value, Failure)):
                self._objects.mark_read(entry)
                self._control.send(Resolve(blob, entry.value))

        if entry.value is None:
            entry.watchers.append(send)
        else:
            send(entry)
