"""Makes lost results again when control asks, from the recipes of their tasks.

Each run costs its task a retry. So whenever a task runs again, all lost results that descend from
it are rebuilt with it. One by one, each would run it anew, since its results are freed in between.

A generator's items are its results. The attempt that is under way remakes those that it has yet
to pass. For the others there is a replay: a call of its own, which may run beside the original.

All of this runs on the reactor's thread.
"""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple

import msgspec

from localray.client.calls.generator_items import GeneratorItems, Replay
from localray.client.calls.recipes import Recipe, Recipes
from localray.client.calls.task import CallIds, Task
from localray.client.control import ControlClient
from localray.client.objects.table import ObjectTable
from localray.client.refs import Entry, result_id
from localray.core.config import Config
from localray.protocol import messages as m
from localray.protocol.values import Failure, blob_of, contents

_NO_RETRIES = "Its task has been run as often as max_retries allows."
_EVICTED = (
    "The record of its task was dropped, to stay within max_lineage_bytes. That also counts the "
    "arguments that only such records keep."
)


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
        self._objects = objects
        self._ids = ids
        self._config = config
        self._admit = admit
        self._recipes = Recipes(control, objects, config.max_lineage_bytes)
        self._lost: set[bytes] = set()  # Blobs, for as long as control knows them.
        self._replaced: set[bytes] = set()  # Those of the lost whose replacement has been sent.
        # Those whose lost descendants have been looked for since the latest loss.
        self._searched: weakref.WeakSet[Recipe] = weakref.WeakSet()
        control.handle(m.Rebuild, self._on_order)
        control.handle(m.ForgetLineage, lambda order: self._forget(order.blob))
        control.handle(m.FindRebuilds, lambda ask: control.reply(ask, self._calls_needed(ask)))

    def on_finished(self, task: Task) -> None:
        """Call while the task still has its inputs."""
        stored = {index: entry for index, entry in enumerate(task.results) if blob_of(entry.value)}
        recipe = self._recipe_for(task) if stored else task.recipe
        if recipe and (model := recipe.task):
            # An actor's death takes all the retries of its calls, but none of their stand-ins.
            if not task.template.stand_in:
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
            self._want(task.recipe, task.stream, task.recipe.blobs)

    def kept(self) -> list[tuple[Task, tuple[Entry, ...]]]:
        """Each task that could be run again, and the inputs that are kept for that."""
        return [
            (recipe.task, tuple(source for source in recipe.sources if isinstance(source, Entry)))
            for recipe in self._recipes
            if recipe.task
        ]

    def recover(self, entry: Entry, then: Callable[[Entry], object]) -> None:
        """For an entry whose blob was on a dead node: find a copy, or take its replacement."""
        blob = blob_of(entry.value)
        assert blob

        def on_answer(found: m.Whereabouts) -> None:
            if found.replacement is None:
                blob.move_to(found.nodes[0])
            elif blob_of(entry.value) is blob:
                entry.keeps += tuple(map(self._objects.adopt, contents(found.replacement)))
                entry.value = found.replacement
            then(entry)

        self._control.recover(blob, on_answer)

    def _recipe_for(self, task: Task) -> Recipe | None:
        recipe: Recipe | None = task.recipe
        if recipe is None and task.template.retries and self._config.lineage_pinning_enabled:
            return self._recipes.record(task)
        return recipe

    def _register(self, task: Task, recipe: Recipe | None, index: int, entry: Entry) -> None:
        blob = blob_of(entry.value)
        assert blob
        if recipe:
            self._recipes.add_blob(blob.id, recipe, index)
            recipe.results[index] = entry
        self._control.send_unhurried(m.Origin(blob.id, entry.id, task.site, bool(recipe)))

    def _forget(self, blob: bytes) -> None:
        self._recipes.forget_blob(blob)
        self._lost.discard(blob)
        self._replaced.discard(blob)

    # Rebuilding

    def _on_order(self, order: m.Rebuild) -> None:
        self._lost.update((order.blob, *order.newly_lost))
        if order.newly_lost:
            self._searched.clear()
        if order.blob in self._replaced:
            return  # The order has crossed its answer.
        runs: list[_Run] = []
        self._replace_with(self._successor(order.blob, runs), order.blob, even_by_failure=True)
        for run in runs:  # It grows as we go: chains are too deep for recursion.
            if run.recipe.can_run():
                self._rebuild_descendants(run.recipe, runs)
                self._start(run, [self._supply(source, runs) for source in run.recipe.sources])
            else:
                self._give_up(run)

    def _successor(self, blob: bytes, runs: list[_Run]) -> Entry:
        """An entry that has a value in place of a lost blob, or that a run will fill."""
        recipe, index = self._recipes.by_blob[blob]
        latest = recipe.results.get(index)
        if latest is None or blob in contents(latest.value) or isinstance(latest.value, Failure):
            return self._remake(recipe, index, runs)
        return latest

    def _rebuild_descendants(self, ancestor: Recipe, runs: list[_Run]) -> None:
        """Nobody has asked for these yet, so a failure is not final: an order may try again."""
        recipes = [ancestor]
        for recipe in recipes:
            if recipe not in self._searched and recipe.can_run():
                self._searched.add(recipe)
                recipes += recipe.children()
                for blobs in recipe.blobs.values():
                    for blob in filter(self._is_missing, blobs):
                        self._successor(blob, runs)

    def _is_missing(self, blob: bytes) -> bool:
        return blob in self._lost and blob not in self._replaced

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
        recipe.streams = [reference for reference in recipe.streams if reference()]
        for reference in recipe.streams:
            if (stream := reference()) and stream.will_pass(index):
                self._want(recipe, stream, [index])
                return stream.wanted[index]
        replay = Replay(self._control, self._objects, self._ids.for_call())
        recipe.streams.append(weakref.ref(replay))
        self._want(recipe, replay, [index, *recipe.blobs])
        runs.append(_Run(recipe, [Entry(result_id(replay.call, 0), self._objects)], replay))
        return replay.wanted[index]

    def _want(self, recipe: Recipe, stream: GeneratorItems, indices: Iterable[int]) -> None:
        stream.wanted |= self._expect(recipe, [i for i in indices if i not in stream.wanted])

    def _expect(self, recipe: Recipe, indices: Iterable[int]) -> dict[int, Entry]:
        results = {index: Entry(result_id(recipe.id, index), self._objects) for index in indices}
        recipe.results.update(results)
        for index, entry in results.items():
            for blob in recipe.blobs.get(index, ()):
                self._replace_with(entry, blob, even_by_failure=False)
        return results

    def _give_up(self, run: _Run) -> None:
        reason = _NO_RETRIES if run.recipe.task else _EVICTED
        failure = Failure("ObjectReconstructionFailedError", reason)
        for entry in run.results:
            self._objects.resolve(entry, failure)
        if run.replay:
            run.replay.end(failure)

    def _start(self, run: _Run, inputs: list[Entry]) -> None:
        recipe, results, replay = run
        model = recipe.task
        assert model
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
            route=model.template.route.for_rebuilds(),
            results=tuple(results),
            inputs=tuple(inputs),
            keeps=model.keeps,
            retries=model.retries,
            parent=None,
            submitted=time.time(),
            attempt=model.attempt + 1,
            site=model.site,
            recipe=recipe,
            stream=replay,
            stand_in=model.template.stand_in,
        )
        self._admit(task)

    def _replace_with(self, entry: Entry, blob: bytes, *, even_by_failure: bool) -> None:
        """Control ignores a replacement for a blob that still has a copy."""

        def send(entry: Entry) -> None:
            assert entry.value is not None
            is_wanted = blob in self._recipes.by_blob and blob not in self._replaced
            if is_wanted and (even_by_failure or not isinstance(entry.value, Failure)):
                self._objects.mark_read(entry)
                self._control.send(m.Resolve(blob, entry.value))
                if blob in self._lost:
                    self._replaced.add(blob)

        if entry.value is None:
            entry.watchers.append(send)
        else:
            send(entry)

    def _calls_needed(self, ask: m.FindRebuilds) -> list[tuple[bytes, str]]:
        """The calls that an actor must run again to replace a lost blob, each with its group."""
        unvisited = [self._recipes.by_blob[ask.blob]] if self._is_missing(ask.blob) else []
        seen: set[Recipe] = set()
        calls: list[tuple[bytes, str]] = []
        while unvisited:
            recipe = unvisited.pop()[0]
            if recipe in seen or not recipe.task:
                continue
            seen.add(recipe)
            template = recipe.task.template
            if template.actor and template.actor.id == ask.actor:
                ids = [stream.call for reference in recipe.streams if (stream := reference())]
                group = template.options.group if template.options else ""
                calls += [(id, group) for id in (recipe.id, *ids)]
            for source in recipe.sources:
                if not isinstance(source, Entry) and self._is_awaited(*source):
                    unvisited.append(source)
        return calls

    def _is_awaited(self, recipe: Recipe, index: int) -> bool:
        if (entry := recipe.results.get(index)) is None:
            return False  # A run that needed it would be holding it.
        return entry.value is None or any(map(self._is_missing, contents(entry.value)))
