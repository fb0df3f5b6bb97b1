"""What `@remote` makes of a class, and the handles to its instances."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, NoReturn, TypeAlias, TypeVar

from localray.calls import graphs, placement
from localray.calls import options as opt
from localray.calls.handles import ActorHandle, ActorMethod, check_group, weak_handle
from localray.calls.interface import ClassInterface, Interface
from localray.calls.signature import ANYTHING, Signature
from localray.client import current, portability
from localray.client.calls.functions import pack_code
from localray.client.client import Client
from localray.client.objects.serializer import Keeps
from localray.core.ids import ACTOR_ID_SIZE, JOB_ID_SIZE
from localray.core.text import printable
from localray.driver.access import connected
from localray.exceptions import ActorAlreadyExistsError
from localray.protocol.messages import CreateActor, FindActor
from localray.protocol.specs import ActorSpec
from localray.protocol.values import Payload

__all__ = [
    "ActorClass",
    "ActorClassInheritanceException",
    "ActorHandle",
    "ActorMethod",
    "exit_actor",
]

T = TypeVar("T", covariant=True)

ActorProxy: TypeAlias = ActorHandle[T] | type[T]  # How Ray's documentation annotates a handle.

_ASYNC_CONCURRENCY = 1000


class ActorClassInheritanceException(TypeError):
    """A class has an actor class among its bases."""


class _Metadata(NamedTuple):
    class_name: str
    modified_class: type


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
        loop = getattr(cls, "__event_loop__", "asyncio")
        if loop not in ("asyncio", "uvloop"):
            raise ValueError(f"__event_loop__ must be 'asyncio' or 'uvloop', but is {loop!r}.")
        has_own_way = any("__init__" in vars(c) or "__new__" in vars(c) for c in cls.__mro__[:-1])
        unchecked = Signature(self.interface.name, ANYTHING if has_own_way else ())
        self.signature = self.interface.signatures.get("__init__", unchecked)
        self._exported: tuple[Client, Payload, Keeps] | None = None

    def export(self, client: Client) -> Payload:
        if self._exported is None or self._exported[0] is not client:
            self._exported = (client, *pack_code(client.serializer, self.cls, self.interface.name))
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
        if options.get("get_if_exists") and (
            found := client.control.ask(FindActor(name or "", namespace))
        ):
            return weak_handle(client, found.id, found.interface)

        interface, concurrency = self._resolve_options()
        cls, scope = self._class.export(client), client.context.scope
        payload, keeps, inputs = client.serializer.pack_arguments(args, kwargs, interface.cls.name)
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
            detached=opt.get(options, "lifetime", client.context.job.actor_lifetime) == "detached",
            max_restarts=int(opt.get(options, "max_restarts", 0)),
            is_async=interface.cls.is_async,
            concurrency=concurrency,
            writable_args=interface.writable_args,
            event_loop=getattr(self._cls, "__event_loop__", "asyncio"),
        )
        entry = client.objects.create(spec.id)
        if not name:
            client.objects.tell_of(entry, CreateActor(spec))
        elif found := client.control.ask(CreateActor(spec)):
            if options.get("get_if_exists"):
                return weak_handle(client, found.id, found.interface)
            raise ActorAlreadyExistsError(
                f"The name {name} (namespace={namespace}) is already taken. Choose another, or "
                f"use that actor: get_actor({name!r}), or the option get_if_exists=True."
            )
        del keeps  # Their release is queued behind the creation, which holds them from then on.
        return ActorHandle(entry, spec.interface)

    def bind(self, /, *args: Any, **kwargs: Any) -> graphs.ClassNode:
        """A node of a graph, which stands for a new actor until `.execute()`."""
        self._class.signature.check(args, kwargs)
        return graphs.ClassNode(self, self._class.interface, args, kwargs)

    def options(self, **options: Any) -> ActorClass[T]:
        """The same class with some options replaced, for the actors made through the result."""
        opt.validate(options, opt.ACTOR, "actors")
        if self._is_variant:
            portability.note_refused("options() of the result of options()")
        if "concurrency_groups" in options:
            portability.note_refused("concurrency_groups in options()")
        variant: ActorClass[T] = object.__new__(ActorClass)
        vars(variant).update(vars(self), _options={**self._options, **options}, _is_variant=True)
        return variant

    def _remote(
        self,
        args: Sequence[Any] | None = None,
        kwargs: dict[str, Any] | None = None,
        **options: Any,
    ) -> ActorHandle[T]:
        """Ray's older spelling of `.options(**options).remote(*args, **kwargs)`."""
        return (self.options(**options) if options else self).remote(*args or (), **kwargs or {})

    # Tests and libraries reach the plain class and the options through these names of Ray's.

    @property
    def __ray_actor_class__(self) -> type:
        return self._cls

    @property
    def __ray_metadata__(self) -> _Metadata:
        return _Metadata(self.__name__, self._cls)

    @property
    def _default_options(self) -> dict[str, Any]:
        return dict(self._options)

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

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *(n for n in dir(self._cls) if not n.startswith("__"))})

    def __mro_entries__(self, bases: object) -> NoReturn:
        raise ActorClassInheritanceException(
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
        self._is_variant = False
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
        asked = (self._options.get(name) for name in ("num_gpus", "resources", "accelerator_type"))
        return int(any(value not in (None, {}) for value in asked))

    def _resolve_options(self) -> tuple[Interface, dict[str, int]]:
        options, cls = self._options, self._class.interface
        limit = int(options.get("max_concurrency") or (_ASYNC_CONCURRENCY if cls.is_async else 1))
        declared = options.get("concurrency_groups") or {}
        groups = {name: int(size) for name, size in declared.items() if size}
        is_concurrent = cls.is_async or limit > 1
        out_of_order = opt.get(options, "allow_out_of_order_execution", is_concurrent)
        if not out_of_order and is_concurrent:
            raise ValueError(
                "An async or threaded actor cannot have allow_out_of_order_execution=False, "
                "since its calls overlap. Leave that option out."
            )
        # Calls of a group with several threads overlap, so they are in order only by request.
        is_asked = options.get("allow_out_of_order_execution") is not None
        ordered = {"", *(name for name, threads in groups.items() if threads == 1 or is_asked)}
        interface = Interface(
            cls,
            ordered_groups=frozenset(() if out_of_order else ordered),
            max_task_retries=int(opt.get(options, "max_task_retries", 0)),
            max_pending_calls=int(opt.get(options, "max_pending_calls", -1)),
            groups=tuple(groups),
            has_history=opt.get(options, "enable_task_events", True),
            writable_args=opt.get(options, "writable_args", False),
            most_unread=int(opt.get(options, opt.ACTOR_BACKPRESSURE, -1)),
        )
        for method in cls.methods.values():
            check_group(method.options, cls.name, declared)
        return interface, {"": limit, **groups}
