"""Hosts one actor: constructs it, serves its calls, and takes it down."""

from __future__ import annotations

import gc
import inspect
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from types import MethodType
from typing import TYPE_CHECKING, Any

from localray.client import errors
from localray.client.client import Client
from localray.client.objects.local_store import LocalStore
from localray.core import system
from localray.core.clock import now
from localray.core.ids import creation_task_id
from localray.exceptions import AsyncioActorExit
from localray.protocol import messages as m
from localray.protocol.values import Failure
from localray.worker import replies
from localray.worker.concurrency import LoopGroup, ThreadGroup
from localray.worker.execution import Executor
from localray.worker.mailbox import Channel, Mailbox
from localray.worker.moving import POLL, Mover
from localray.worker.process import Process

if TYPE_CHECKING:
    from localray.worker.async_calls import AsyncCalls

_LAST_CALLS = 1.0  # Seconds for the calls that an exiting actor has submitted to others.
_UNWINDING = 5.0  # Seconds for a call that has asked to exit to leave its `finally` blocks.


class ActorServer:
    def __init__(
        self,
        client: Client,
        mailbox: Mailbox,
        executor: Executor,
        process: Process,
        order: m.BecomeActor,
    ) -> None:
        self._client = client
        self._context = context = client.context
        self._mailbox = mailbox
        self._executor = executor
        self._process = process
        self._label = process.label
        self._order = order
        self._spec = spec = order.spec
        self._stop: SystemExit | None = None
        # For each concurrent call or asyncio task that has asked to stop, whether it has ended.
        self._has_unwound: list[Callable[[], bool]] = []
        self._is_moving = False  # It stops for no other reason than that its node drains.
        self._mover = Mover(client, executor.running, self._stop_to_move)
        context.actor, context.restarts = spec, order.restarts
        context.enter_lease(order.lease, spec.needs, spec.depth)
        context.on_exit_actor = self.request_stop
        context.has_unsent_replies = self._has_unsent_replies

        self._loops: dict[str, AsyncCalls] = {}
        self._threads: dict[str, ThreadGroup] = {}
        for group, limit in spec.concurrency.items():
            name = f"localray-{spec.class_name}-{group or 'default'}"
            if spec.is_async:
                from localray.worker.async_calls import AsyncCalls

                loop = LoopGroup(name, limit, self._on_crash, spec.event_loop)
                self._loops[group] = AsyncCalls(client, executor, self, loop)
            elif spec.concurrency != {"": 1}:
                self._threads[group] = ThreadGroup(name, limit, self._on_crash)
        process.on_end(self._halt)
        if self._threads and system.address_space() and isinstance(client.store, LocalStore):
            client.store.map_now()  # The threads' stacks and heaps would leave no room for it.

    def serve(self, orders: Sequence[m.Message]) -> None:
        if not self._construct():
            return
        serve = self._run_here
        if self._loops or self._threads:
            serve = self._pass_to_loops if self._loops else self._pass_to_threads
        self._on_orders(orders)
        while self._stop is None:
            for channel, messages in self._mailbox.receive(None):
                if channel is self._mailbox.orders:
                    self._on_orders(messages)
                else:
                    serve(channel, messages)  # type: ignore[arg-type]
            self._client.release_dropped()
        if self._is_moving:
            self._finish_calls()
        if self._context.exiting:
            self._mailbox.orders.send((m.ActorExiting(),))
        elif self._is_moving:
            self._mailbox.orders.send((m.Moved(),))
        if not self._process.is_over:
            self._take_down()
        raise self._stop

    def load(self, call: m.Call) -> Callable[..., Any]:
        match call.target:
            case "__ray_ready__":
                return lambda: True
            case "__ray_call__":
                return lambda fn, /, *args, **kwargs: fn(self._context.instance, *args, **kwargs)
            case "__ray_terminate__":
                return self._context.exit_actor
        instance, name = self._context.instance, call.target
        method: Callable[..., Any] = getattr(instance, name)  # type: ignore[arg-type]
        if type(method) is MethodType and method.__self__ is instance and method.__name__ == name:
            return method
        return _method_of_class(instance, str(name), method)

    @property
    def is_stopping(self) -> bool:
        return self._stop is not None

    def _has_unsent_replies(self) -> bool:
        is_storing = any(loop.is_storing for loop in self._loops.values())
        return is_storing or not self._mailbox.has_delivered()

    def _on_orders(self, orders: Sequence[m.Message]) -> None:
        if any(isinstance(order, m.Retire) for order in orders):
            self._stop, self._is_moving = self._stop or SystemExit(0), False

    def request_stop(self, stop: SystemExit) -> None:
        """From any thread."""
        if stop.code == 0:  # As in Ray, `sys.exit(0)` is final, but a bare `sys.exit()` is not.
            self._context.exiting = True
        if call := self._context.concurrent_call.get(None):
            self._has_unwound.append(lambda: call.id not in self._executor.running)
        for loop in self._loops.values():
            if task := loop.group.current_task():
                self._has_unwound.append(task.done)
        self._stop, self._is_moving = self._stop or stop, False
        self._mailbox.ring()

    def _stop_to_move(self) -> None:
        """On the reactor's thread."""
        self._is_moving = True  # Before the test, so that another thread's stop always undoes it.
        if self._stop is None:
            self._stop = SystemExit(0)
            self._mailbox.ring()
        else:
            self._is_moving = False

    def _finish_calls(self) -> None:
        """Those that come meanwhile are dropped. Their callers send them to the next life."""
        groups: list[ThreadGroup | LoopGroup] = [*self._threads.values()]
        groups += (loop.group for loop in self._loops.values())
        while self._is_moving and (
            not all(group.is_idle() for group in groups)
            or self._mover.awaits_own_calls()
            or not self._mailbox.has_delivered()
        ):
            for channel, messages in self._mailbox.receive(POLL):
                if channel is self._mailbox.orders:
                    self._on_orders(messages)

    def _halt(self) -> None:
        self._stop, self._is_moving = SystemExit(1), False
        for threads in self._threads.values():
            threads.close()
        for loop in self._loops.values():
            loop.group.close()

    # Beginning and end

    def _construct(self) -> bool:
        spec, context = self._spec, self._context
        name = f"{spec.class_name}.__init__"
        self._label.set(spec.class_name)
        context.main_call = m.Call(creation_task_id(spec.id), "__init__", spec.args)
        failed = [value for value in self._order.inputs if isinstance(value, Failure)]
        failure = errors.input_failed(name, failed[0]) if failed else None
        try:
            if not failure:
                self._on_own_thread(self._instantiate)
        except BaseException as error:
            if context.exiting:
                self._mailbox.orders.send((m.ActorExiting(),))
                return False
            if isinstance(error, SystemExit):
                raise
            failure, _keeps = self._executor.replies.describe(name, error)
        context.main_call = None
        if not self._client.objects.may_reply():
            self._client.objects.confirm()  # Control is about to let go of the arguments.
        self._mailbox.orders.send((m.Constructed(failure),))
        if failure:
            self._mailbox.read_orders()  # Control holds what the error contains before it answers.
        elif any("__repr__" in vars(cls) for cls in type(self._context.instance).__mro__[:-1]):
            self._label.set(replies.describe(self._context.instance))
            self._label.set_title(spec.class_name)
        return failure is None

    def _instantiate(self) -> object:
        """Returns a coroutine if the constructor has yet to be awaited."""
        inputs: Any = self._order.inputs
        cls = self._client.reader.unpack(self._spec.cls)
        self._mailbox.report_imports(always=True)
        args, kwargs = self._executor.unpack_arguments(
            self._spec.args, inputs, self._spec.writable_args, recover=True
        )
        if inspect.iscoroutinefunction(cls.__init__):
            return self._await_constructor(cls, args, kwargs)
        self._context.instance = cls(*args, **kwargs)
        return None

    async def _await_constructor(
        self, cls: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        instance = cls.__new__(cls, *args, **kwargs)
        await instance.__init__(*args, **kwargs)
        self._context.instance = instance

    def _on_own_thread(self, function: Callable[[], object]) -> None:
        """What an async actor builds, such as a queue, belongs to the loop of its methods."""
        if self._loops:
            self._loops[""].group.call(function)
        else:
            function()

    def _let_exiting_calls_unwind(self) -> None:
        """Their frames refer to the instance, whose `__del__` would otherwise never run."""
        deadline = now() + _UNWINDING
        while not all(has_unwound() for has_unwound in self._has_unwound) and now() < deadline:
            time.sleep(0.001)

    def _take_down(self) -> None:
        self._let_exiting_calls_unwind()
        for loop in self._loops.values():
            loop.finish_replies(_LAST_CALLS)
        try:
            if hook := getattr(self._context.instance, "__ray_shutdown__", None):
                self._on_own_thread(hook)
        except (SystemExit, AsyncioActorExit):
            pass  # The hook has asked for what is under way already.
        except Exception:
            traceback.print_exc()
        hook = self._context.instance = None
        self._has_unwound.clear()  # A task keeps its exception, and so the frames.
        assert self._stop
        self._stop = SystemExit(self._stop.code)  # Its traceback may refer to the instance.
        gc.collect()
        if self._client.reactor.calls or self._client.tasks.unfinished:
            self._client.tasks.wait_until_idle(_LAST_CALLS)

    # Calls

    def _run_here(self, channel: Channel, calls: Sequence[m.Call]) -> None:
        context = self._context
        for call in calls:
            if self._stop:
                return
            if channel.refused_groups:
                if isinstance(call, m.Resume):
                    channel.refused_groups.clear()
                continue
            context.main_call = call
            done = self._run(channel, call)
            if done and done.values:
                channel.reply((done,))
            elif done:
                _refuse(channel, call, "")
            context.main_call = None

    def _pass_to_threads(self, channel: Channel, calls: Sequence[m.Call | m.Resume]) -> None:
        for call in calls:
            if isinstance(call, m.Resume):
                self._threads[call.group].submit(partial(channel.refused_groups.remove, call.group))
                continue
            group = call.options.group if call.options else ""
            try:
                self._threads[group].submit(partial(self._run_on_thread, channel, call, group))
            except RuntimeError as error:  # The group has no thread, and none can be started.
                channel.reply((self._executor.failed(channel.caller, call, error, 0),))

    def _pass_to_loops(self, channel: Channel, calls: Sequence[m.Call]) -> None:
        batches: dict[str, list[m.Call]] = {}
        for call in calls:
            batches.setdefault(call.options.group if call.options else "", []).append(call)
        for group, batch in batches.items():
            self._loops[group].submit(channel, batch)

    def _run(self, channel: Channel, call: m.Call) -> m.Done | None:
        """None if the actor is to exit instead of replying."""
        started = time.time()
        try:
            done = self._executor.run(channel, call, self)
        except SystemExit as stop:
            self.request_stop(SystemExit(stop.code))
            return None
        done.started = started
        if cancelled := self._context.cancelled:
            cancelled.pop(call.id, None)
        return done

    def _run_on_thread(self, channel: Channel, call: m.Call, group: str) -> None:
        if self._stop or group in channel.refused_groups:
            return
        self._context.concurrent_call.set(call)
        self._executor.running[call.id] = None
        done = self._run(channel, call)
        # Not after the reply, or a retry, which has the same id, could start on another thread.
        del self._executor.running[call.id]
        if done and (done.values or self._spec.concurrency[group] > 1):
            done.thread = threading.get_ident()
            channel.reply((done,))
        elif done:
            _refuse(channel, call, group)

    def _on_crash(self, error: BaseException) -> None:
        """One of our threads has failed outside user code, so some call may never be answered."""
        if self._stop is None or self._is_moving:
            traceback.print_exception(error)
            self.request_stop(SystemExit(1))


def _method_of_class(
    instance: object, name: str, attribute: Callable[..., Any]
) -> Callable[..., Any]:
    """A handle offers the class's methods, so an attribute of the instance must not hide one."""
    if name not in getattr(instance, "__dict__", ()):
        return attribute
    member: Any = inspect.getattr_static(type(instance), name, attribute)
    method: Callable[..., Any] = (
        member.__get__(instance, type(instance)) if hasattr(member, "__get__") else member
    )
    return method


def _refuse(channel: Channel, call: m.Call, group: str) -> None:
    """The call cannot run yet, and those behind it must not overtake it."""
    channel.refused_groups.add(group)
    channel.reply((m.SendAgain(call.id, group),))
