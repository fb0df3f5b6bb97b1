"""Actor handles, and the methods that they offer."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, Generic, NoReturn, TypeVar

from localray.calls import graphs
from localray.calls import interface as interfaces
from localray.calls import options as opt
from localray.client import portability, refs
from localray.client.calls.task import CallTemplate
from localray.client.client import Client
from localray.client.owners import client_of
from localray.client.refs import Entry, ObjectRef, ref_to
from localray.core.ids import ActorID
from localray.core.text import suggestion
from localray.exceptions import PendingCallsLimitExceeded
from localray.protocol.specs import TaskLabel

T = TypeVar("T", covariant=True)


class _Target:
    """An actor as one handle sees it. Its methods refer to this, so the handle is in no cycle."""

    def __init__(self, entry: Entry, encoded: bytes) -> None:
        self.entry = entry
        self.encoded = encoded
        self.interface = interfaces.decode(encoded)
        self.pending: set[Entry] = set()  # The first result of each unfinished call.

    def count_call(self, result: Entry) -> None:
        # The watcher comes first, or an interrupt could leave a call counted for ever.
        result.watchers.append(self.pending.discard)
        try:
            self.pending.add(result)
        finally:
            if result.value is not None:
                self.pending.discard(result)

    def check_room(self, client: Client) -> None:
        limit = self.interface.max_pending_calls
        if len(self.pending) >= limit and not client.control.on_reactor():
            # The caller can see a result a moment before the reactor has told its watchers.
            client.control.block(lambda finish: finish(None))
        if len(self.pending) >= limit:
            raise PendingCallsLimitExceeded(
                f"{self.interface.cls.name} already has {limit} unfinished calls from this handle, "
                "its max_pending_calls. Wait for some of them, or raise that option."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        if self.entry.hold is None:
            return _weak_target, (self.entry.id, self.encoded)
        return _Target, (self.entry, self.encoded)


def _weak_target(id: bytes, encoded: bytes) -> _Target:
    return _Target(Entry(id, refs.tables.current()), encoded)


def weak_handle(client: Client, id: bytes, encoded: bytes) -> ActorHandle[Any]:
    """A handle that does not keep its actor alive."""
    return ActorHandle(Entry(id, client.objects), encoded)


class ActorHandle(Generic[T]):
    """Stands for an actor: `handle.method.remote(...)`. It can be passed to tasks and actors."""

    def __init__(self, entry: Entry, encoded: bytes) -> None:
        self._target = _Target(entry, encoded)

    @property
    def _actor_id(self) -> ActorID:
        return ActorID(self._target.entry.id)

    _ray_actor_id = _actor_id

    def __getattr__(self, name: str) -> ActorMethod:
        cls = self._target.interface.cls if name != "_target" else None
        if cls is None or name not in cls.methods or name in _OWN_PROTOCOL:
            hint = ""
            if cls and not name.startswith("_"):
                public = (method for method in cls.methods if not method.startswith("_"))
                hint = f". A handle has only the methods of {cls.name}. {suggestion(name, public)}"
            raise AttributeError(f"'ActorHandle' object has no attribute {name!r}{hint}")
        kind = _DecoratedMethod if cls.methods[name].invocation_decorator else ActorMethod
        method = vars(self)[name] = kind(self._target, name, cls.methods[name].options)
        return method

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self._target.interface.cls.methods})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ActorHandle) and other._target.entry.id == self._target.entry.id

    def __hash__(self) -> int:
        return hash(self._target.entry.id)

    def __repr__(self) -> str:
        return f"Actor({self._target.interface.cls.name}, {self._target.entry.id.hex()})"

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (ActorHandle,), {"_target": self._target}

    def __deepcopy__(self, memo: object) -> ActorHandle[T]:
        return self


_OWN_PROTOCOL = ("__getstate__", "__setstate__", "__getnewargs__", "__getnewargs_ex__")


class ActorMethod:
    """One method of one actor."""

    def __init__(self, target: _Target, name: str, options: opt.Options) -> None:
        self._target = target
        self._name = name
        self._options = options
        self._signature = target.interface.cls.signatures[name]
        self._template: CallTemplate | None = None
        self._is_variant = False

    @property
    def _method_name(self) -> str:
        return self._name

    def remote(self, /, *args: Any, **kwargs: Any) -> ObjectRef[Any]:
        """Call the method, and return a ref to its result at once."""
        if kwargs or len(args) not in self._signature.accepted:
            self._signature.check(args, kwargs)
        target = self._target
        client = client_of(target.entry)
        template = self._template or self._make_template(client)
        if target.interface.max_pending_calls > 0:
            target.check_room(client)
            task = client.submitter.submit(template, args, kwargs)
            target.count_call(task.results[0])
        else:
            task = client.submitter.submit(template, args, kwargs)
        if template.options is None:
            return ref_to(task.results[0])
        return opt.shape_results(task, template.options)  # type: ignore[no-any-return]

    def bind(self, /, *args: Any, **kwargs: Any) -> Any:
        """A node of a graph, which stands for this call. With `num_returns`, a node for each."""
        self._signature.check(args, kwargs)
        node = graphs.ClassMethodNode(self, args, kwargs)
        return graphs.outputs_of(node, self._options.get("num_returns"))

    def options(self, **options: Any) -> ActorMethod:
        """The same method with some options replaced, for the calls made through the result."""
        if self._is_variant:
            portability.note_refused("options() of the result of options()")
        opt.validate_for_method(options)
        check_group(options, self._target.interface.cls.name, self._target.interface.groups)
        variant = type(self)(self._target, self._name, {**self._options, **options})
        variant._is_variant = True
        return variant

    def _remote(
        self,
        args: Sequence[Any] | None = None,
        kwargs: dict[str, Any] | None = None,
        **options: Any,
    ) -> Any:
        """Ray's older spelling of `.options(**options).remote(*args, **kwargs)`."""
        return (self.options(**options) if options else self).remote(*args or (), **kwargs or {})

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        call = f"handle.{self._name}"
        raise TypeError(
            f"Actor methods cannot be called directly. Instead of {call}(), use {call}.remote()."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._target, self._name, self._options)

    def _make_template(self, client: Client) -> CallTemplate:
        entry, interface, options = self._target.entry, self._target.interface, self._options
        name = f"{interface.cls.name}.{self._name}"
        writable = opt.get(options, "writable_args", interface.writable_args)
        method = interface.cls.methods[self._name]
        is_asked_to_stream = method.wraps_generator and options.get("num_returns") in opt.STREAMS
        check_group(options, interface.cls.name, interface.groups)
        call = opt.call_options(
            name,
            {**options, "writable_args": writable},
            is_generator=method.is_generator or is_asked_to_stream,
            most_unread=interface.most_unread,
        )
        retries = int(opt.get(options, "max_task_retries", interface.max_task_retries))
        label = TaskLabel(options.get("name") or name, name, actor=entry.id)
        has_history = opt.get(options, "enable_task_events", interface.has_history)
        stand_in = options.get("_stand_in")
        self._template = CallTemplate(
            scope=None,
            name=label.name,
            label=label if has_history else None,
            target=self._name,
            route=client.actors.route(entry.id, interface.ordered_groups),
            options=call,
            returns=max(1, call.num_returns if call else 1),
            retries=retries,
            actor=entry,
            group=call.group if call else "",
            streams=call is not None and call.yields in opt.STREAMS,
            stand_in=stand_in and stand_in._template_for(client),
        )
        return self._template


class _DecoratedMethod(ActorMethod):
    """One with an invocation decorator. It has its own class, so that others pay nothing."""

    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        submit = super().remote
        decorate = self._target.interface.cls.methods[self._name].invocation_decorator
        assert decorate
        return decorate(lambda args, kwargs: submit(*args, **kwargs))(args, kwargs)


def check_group(options: opt.Options, actor: str, groups: Collection[str]) -> None:
    group = options.get("concurrency_group")
    if group and group not in groups:
        raise ValueError(
            f"{actor} has no concurrency group {group!r} that can run a call. Declare it, with a "
            f"size of 1 or more: @remote(concurrency_groups={{{group!r}: 1}})."
        )
