"""What `@remote` makes of a class, and the handles to its instances."""

from __future__ import annotations

import os
import weakref
from typing import Any, Generic, NoReturn, TypeVar

from localray.calls import interface as interfaces
from localray.calls import options as opt
from localray.calls import placement
from localray.calls.interface import ClassInterface, Interface
from localray.calls.signature import ANYTHING, Signature
from localray.client import current
from localray.client.client import Client
from localray.client.functions import pack_code
from localray.client.packing import Keeps
from localray.client.refs import Entry, ObjectRef, client_of, ref_to
from localray.client.tasks import Plan
from localray.core.ids import ACTOR_ID_SIZE, JOB_ID_SIZE, ActorID
from localray.core.text import printable, suggestion
from localray.driver.session import connected
from localray.exceptions import ActorAlreadyExistsError, PendingCallsLimitExceeded
from localray.rpc.messages import CreateActor, FindActor
from localray.rpc.specs import ActorSpec, TaskLabel
from localray.rpc.values import Payload

__all__ = ["ActorClass", "ActorHandle", "ActorMethod", "exit_actor"]

T = TypeVar("T", covariant=True)

_ASYNC_CONCURRENCY = 1000


def exit_actor() -> NoReturn:
    """End the calling actor for good. Its exit hooks run, and its unfinished calls fail."""
    if current.client is None or current.client.context.actor is None:
        raise TypeError("exit_actor() was called on a non-actor process. Call it in a method.")
    current.client.context.exit_actor()


class _Class:
    """A class, shared by all its variants. It is pickled at its first use in each runtime."""

    def __init__(self, cls: type) -> None:
        self.cls = cls
        self.interface = ClassInterface.of(cls)
        has_own_way = any("__init__" in vars(c) or "__new__" in vars(c) for c in cls.__mro__[:-1])
        unchecked = Signature(self.interface.name, ANYTHING if has_own_way else ())
        self.signature = self.interface.signatures.get("__init__", unchecked)
        self._exported: tuple[Client, Payload, Keeps] | None = None

    def export(self, client: Client) -> Payload:
        if self._exported is None or self._exported[0] is not client:
            self._exported = (client, *pack_code(client, self.cls, self.interface.name))
        return self._exported[1]


class ActorClass(Generic[T]):
    """A class whose instances each live in a process of their own."""

    def __init__(self, cls: type[T], options: opt.Options) -> None:
        opt.validate(options, opt.ACTOR, "actors")
        self.__setstate__((cls, options))

    def remote(self, /, *args: Any, **kwargs: Any) -> ActorHandle[T]:
        """Start an actor, and return its handle at once."""
        self._class.signature.check(args, kwargs)
        options, name = self._options, self._options.get("name")
        if options.get("get_if_exists") and not name:
            raise ValueError("get_if_exists needs a name to look for. Give the actor a name too.")
        client = connected()
        namespace = options.get("namespace") or client.context.job.namespace
        if options.get("get_if_exists") and (found := client.ask(FindActor(name or "", namespace))):
            return weak_handle(client, found.id, found.interface)

        interface, concurrency = self._resolve_options()
        cls, scope = self._class.export(client), client.context.scope
        payload, keeps, inputs = client.packer.pack_arguments(args, kwargs, interface.cls.name)
        client.objects.share(inputs)
        spec = ActorSpec(
            id=os.urandom(ACTOR_ID_SIZE - JOB_ID_SIZE) + client.context.job_id,
            class_name=interface.cls.name,
            module=printable(self._class.cls.__module__),
            cls=cls,
            args=payload,
            inputs=[entry.id for entry in inputs],
            interface=interface.encode(),
            needs=placement.needs(interface.cls.name, options, scope, self._default_cpus()),
            depth=scope.depth,
            name=name or "",
            namespace=namespace,
            detached=options.get("lifetime") == "detached",
            max_restarts=int(opt.get(options, "max_restarts", 0)),
            is_async=interface.cls.is_async,
            concurrency=concurrency,
        )
        entry = client.objects.create(spec.id)
        if not name:
            client.tell(CreateActor(spec))
        elif found := client.ask(CreateActor(spec)):
            if options.get("get_if_exists"):
                return weak_handle(client, found.id, found.interface)
            raise ActorAlreadyExistsError(
                f"The name {name} (namespace={namespace}) is already taken. Choose another, or "
                f"use that actor: get_actor({name!r}), or the option get_if_exists=True."
            )
        client.objects.mark_published()
        del keeps  # Their release is queued behind the creation, which holds them from then on.
        return ActorHandle(entry, spec.interface)

    def options(self, **options: Any) -> ActorClass[T]:
        """The same class with some options replaced, for the actors made through the result."""
        opt.validate(options, opt.ACTOR, "actors")
        variant: ActorClass[T] = object.__new__(ActorClass)
        vars(variant).update(vars(self), _options={**self._options, **options})
        return variant

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        name = self.__name__
        raise TypeError(
            f"Actors cannot be instantiated directly. Instead of {name}(), use {name}.remote()."
        )

    def __getattr__(self, name: str) -> Any:
        """Constants and static methods, which the class's own code reaches through its name."""
        if name.startswith("__") or name in ("_cls", "_described"):
            raise AttributeError(f"'ActorClass' object has no attribute {name!r}")
        return getattr(self._cls, name)

    def __mro_entries__(self, bases: object) -> NoReturn:
        raise TypeError(
            f"Inheriting from actor classes is not supported. Leave {self.__name__} a plain "
            "class, and apply remote to each subclass."
        )

    def __repr__(self) -> str:
        return f"ActorClass({self._cls.__module__}.{self.__name__})"

    def __reduce__(self) -> tuple[Any, ...]:
        # In two steps, since the class's methods may refer to this very object.
        return object.__new__, (ActorClass,), (self._cls, self._options)

    def __setstate__(self, state: tuple[type, opt.Options]) -> None:
        self._cls, self._options = state
        self._described: list[_Class] = []  # Not yet: unpickling may still be filling the class.
        self.__name__, self.__doc__ = self._cls.__name__, self._cls.__doc__
        self.__qualname__, self.__module__ = self._cls.__qualname__, self._cls.__module__

    @property
    def _class(self) -> _Class:
        if not self._described:
            self._described.append(_Class(self._cls))
        return self._described[0]

    def _default_cpus(self) -> int:
        """As in Ray: none, unless the actor asks for some other resource."""
        return int(
            any(
                self._options.get(name) is not None
                for name in ("num_gpus", "resources", "accelerator_type")
            )
        )

    def _resolve_options(self) -> tuple[Interface, dict[str, int]]:
        options, cls = self._options, self._class.interface
        limit = int(opt.get(options, "max_concurrency", _ASYNC_CONCURRENCY if cls.is_async else 1))
        groups = {name: int(n) for name, n in opt.get(options, "concurrency_groups", {}).items()}
        is_concurrent = cls.is_async or limit > 1 or bool(groups)
        out_of_order = opt.get(options, "allow_out_of_order_execution", is_concurrent)
        if not out_of_order and (cls.is_async or limit > 1):
            raise ValueError(
                "An async or threaded actor cannot have allow_out_of_order_execution=False, "
                "since its calls overlap. Leave that option out."
            )
        interface = Interface(
            cls,
            in_order=not out_of_order,
            max_task_retries=int(opt.get(options, "max_task_retries", 0)),
            max_pending_calls=int(opt.get(options, "max_pending_calls", -1)),
            groups=tuple(groups),
            has_history=opt.get(options, "enable_task_events", True),
        )
        for method in cls.methods.values():
            _check_group(method.options, interface)
        return interface, {"": limit, **groups}


class _Target:
    """An actor as one handle sees it. Its methods refer to this, so the handle is in no cycle."""

    def __init__(self, entry: Entry, encoded: bytes) -> None:
        self.entry = entry
        self.encoded = encoded
        self.interface = interfaces.decode(encoded)
        self.pending: list[weakref.ref[Entry]] = []

    def check_room(self) -> None:
        limit = self.interface.max_pending_calls
        self.pending = [call for call in self.pending if (e := call()) and e.value is None]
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
    return _Target(Entry(id, current.client), encoded)


def weak_handle(client: Client, id: bytes, encoded: bytes) -> ActorHandle[Any]:
    """A handle that does not keep its actor alive."""
    return ActorHandle(Entry(id, client), encoded)


class ActorHandle(Generic[T]):
    """Stands for an actor: `handle.method.remote(...)`. It can be passed to tasks and actors."""

    def __init__(self, entry: Entry, encoded: bytes) -> None:
        self._target = _Target(entry, encoded)

    @property
    def _actor_id(self) -> ActorID:
        return ActorID(self._target.entry.id)

    def __getattr__(self, name: str) -> ActorMethod:
        cls = self._target.interface.cls if name != "_target" else None
        if cls is None or name not in cls.methods or name in _OWN_PROTOCOL:
            hint = ""
            if cls and not name.startswith("_"):
                public = (method for method in cls.methods if not method.startswith("_"))
                hint = f". A handle has only the methods of {cls.name}. {suggestion(name, public)}"
            raise AttributeError(f"'ActorHandle' object has no attribute {name!r}{hint}")
        method = vars(self)[name] = ActorMethod(self._target, name, cls.methods[name].options)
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
        self._plan: Plan | None = None

    def remote(self, /, *args: Any, **kwargs: Any) -> ObjectRef[Any]:
        """Call the method, and return a ref to its result at once."""
        if kwargs or len(args) not in self._signature.accepted:
            self._signature.check(args, kwargs)
        target = self._target
        client = client_of(target.entry)
        plan = self._plan or self._make_plan(client)
        if target.interface.max_pending_calls > 0:
            target.check_room()
            results = client.tasks.submit(plan, args, kwargs)
            target.pending.append(weakref.ref(results[0]))
        else:
            results = client.tasks.submit(plan, args, kwargs)
        if plan.options is None:
            return ref_to(results[0])
        return opt.shape_results(plan, results)  # type: ignore[no-any-return]

    def options(self, **options: Any) -> ActorMethod:
        """The same method with some options replaced, for the calls made through the result."""
        opt.validate(options, opt.METHOD, "actor methods")
        _check_group(options, self._target.interface)
        return ActorMethod(self._target, self._name, {**self._options, **options})

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        call = f"handle.{self._name}"
        raise TypeError(
            f"Actor methods cannot be called directly. Instead of {call}(), use {call}.remote()."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorMethod, (self._target, self._name, self._options)

    def _make_plan(self, client: Client) -> Plan:
        entry, interface, options = self._target.entry, self._target.interface, self._options
        name = f"{interface.cls.name}.{self._name}"
        if interface.cls.methods[self._name].is_generator:
            opt.refuse_generator(name, options)
        call = opt.call_options(options)
        retries = int(opt.get(options, "max_task_retries", interface.max_task_retries))
        label = TaskLabel(options.get("name") or name, name, actor=entry.id)
        has_history = opt.get(options, "enable_task_events", interface.has_history)
        self._plan = Plan(
            scope=None,
            name=label.name,
            label=label if has_history else None,
            target=self._name,
            route=client.actors.route(entry.id, interface.in_order),
            options=call,
            returns=max(1, call.num_returns if call else 1),
            retries=retries,
            actor=entry,
        )
        return self._plan


def _check_group(options: opt.Options, interface: Interface) -> None:
    group = options.get("concurrency_group")
    if group and group not in interface.groups:
        raise ValueError(
            f"{interface.cls.name} has no concurrency group {group!r}. Declare it: "
            f"@remote(concurrency_groups={{{group!r}: 1}})."
        )
