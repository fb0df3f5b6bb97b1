"""What `@remote` makes of a function."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NoReturn, TypeVar, overload

from localray.calls import graphs, placement, reloads
from localray.calls import options as opt
from localray.calls.interface import INVOCATION_DECORATOR
from localray.calls.signature import signature_of
from localray.client import current, portability
from localray.client.calls.functions import Function
from localray.client.calls.task import CallTemplate
from localray.client.client import Client
from localray.client.context import Scope
from localray.client.generators import ObjectRefGenerator
from localray.client.refs import ObjectRef, ref_to
from localray.core.text import printable
from localray.driver.access import connected
from localray.protocol.specs import TaskLabel

__all__ = ["RemoteFunction"]

R = TypeVar("R", covariant=True)
Y = TypeVar("Y")

_DEFAULT_RETRIES = 3
_MOST_TEMPLATES = _MOST_VARIANTS = 32


class _Code:
    """A function, shared by all its variants. It is pickled at its first call in each runtime."""

    def __init__(self, function: Callable[..., Any]) -> None:
        named = function
        while isinstance(named, functools.partial):
            named = named.func
        self.function = function
        self.name = printable(getattr(named, "__name__", type(named).__name__))
        self.module = getattr(named, "__module__", None) or ""
        self.signature = signature_of(self.name, function)
        self._exported: Function | None = None

    def export(self, client: Client) -> Function:
        exported = self._exported  # Read once: in `local_mode`, other clients share this object.
        if exported is None or exported.serializer is not client.serializer:
            run_time = client.run_times.of(self.function)
            exported = self._exported = Function(
                client.serializer, self.function, self.module, self.name, run_time
            )
        return exported


class RemoteFunction(Generic[R]):
    """A function whose calls run as tasks. `R` is what it returns."""

    def __init__(self, function: Callable[..., R], options: opt.Options) -> None:
        opt.validate(options, opt.TASK, "remote functions")
        self._set_up(function, options)
        if inspect.iscoroutinefunction(function):
            portability.note_refused("an `async def` task")
        elif not (inspect.isfunction(function) or "cython" in type(function).__name__):
            portability.note_refused("a task that is not a plain function")

    def _set_up(self, function: Callable[..., Any], options: opt.Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self._code = _Code(function)
        self._options = options
        self._is_variant = False
        if hasattr(function, INVOCATION_DECORATOR):
            self.__class__ = _DecoratedFunction
        self._variants: dict[object, RemoteFunction[R]] = {}
        self._template: CallTemplate | None = None  # The last one used.
        self._templates: dict[
            Scope, CallTemplate
        ] = {}  # A worker runs tasks of several depths in turn.

    @overload  # A function that never returns would otherwise count as a generator.
    def remote(self: RemoteFunction[NoReturn], /, *args: Any, **kwargs: Any) -> ObjectRef[R]: ...
    @overload
    def remote(
        self: RemoteFunction[Iterator[Y]], /, *args: Any, **kwargs: Any
    ) -> ObjectRefGenerator[Y]: ...
    @overload
    def remote(self, /, *args: Any, **kwargs: Any) -> ObjectRef[R]: ...
    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        """Start a task, and return a ref to its result at once.

        A ref among the arguments is replaced by its value. With `num_returns` above 1 the result
        is a list of refs, and with 0 it is None. A generator gives an `ObjectRefGenerator`.
        """
        signature = self._code.signature
        if kwargs or len(args) not in signature.accepted:
            signature.check(args, kwargs)
        client, template = current.client or connected(), self._template
        if template is None or template.scope is not client.context.scope:
            template = self._template = self._template_for(client)
        task = client.submitter.submit(template, args, kwargs)
        if template.options is None:
            return ref_to(task.results[0])
        return opt.shape_results(task, template.options)

    def bind(self, /, *args: Any, **kwargs: Any) -> graphs.FunctionNode:
        """A node of a graph, which stands for this call until `.execute()`."""
        self._code.signature.check(args, kwargs)
        return graphs.FunctionNode(self, args, kwargs)

    def options(self, **options: Any) -> RemoteFunction[R]:
        """The same function with some options replaced, for the calls made through the result."""
        if self._is_variant:
            portability.note_refused("options() of the result of options()")
        key = opt.cache_key(options)
        if variant := self._variants.get(key):
            return variant
        opt.validate(options, opt.TASK, "remote functions")
        if "max_calls" in options:
            raise ValueError("max_calls cannot be set in .options(). Give it to @remote(...).")
        variant = self._with(options)
        if key:  # Many programs give the same options with every call.
            if len(self._variants) >= _MOST_VARIANTS:
                self._variants.clear()
            self._variants[key] = variant
        return variant

    def _remote(
        self,
        args: Sequence[Any] | None = None,
        kwargs: dict[str, Any] | None = None,
        **options: Any,
    ) -> Any:
        """Ray's older spelling of `.options(**options).remote(*args, **kwargs)`."""
        if "max_calls" in options:  # Callers may hand all of `_default_options` back.
            opt.validate(options, opt.TASK, "remote functions")
            variant = self._with(options)
        else:
            variant = self.options(**options) if options else self
        return variant.remote(*args or (), **kwargs or {})

    def _with(self, options: opt.Options) -> RemoteFunction[R]:
        variant = object.__new__(type(self))
        vars(variant).update(
            vars(self),
            _options={**self._options, **options},
            _is_variant=True,
            _template=None,
            _templates={},
            _variants={},
        )
        return variant

    # Tests and libraries read these names of Ray's. Some set the second, which has no effect.

    @property
    def _function(self) -> Callable[..., Any]:
        return self._code.function

    @functools.cached_property
    def _function_name(self) -> str:
        return f"{self._code.module}.{self._code.name}"

    @property
    def _default_options(self) -> dict[str, Any]:
        return dict(self._options)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        name = self._code.name
        raise TypeError(
            f"Remote functions cannot be called directly. Instead of {name}(), use {name}.remote()."
        )

    def __repr__(self) -> str:
        return f"RemoteFunction({self._code.module}.{self._code.name})"

    def __reduce__(self) -> tuple[Any, ...]:
        # In two steps, since a recursive function refers to this very object.
        state = (self._code.function, self._options)
        return object.__new__, (RemoteFunction,), state

    def __setstate__(self, state: tuple[Callable[..., Any], opt.Options]) -> None:
        self._set_up(*state)

    def _template_for(self, client: Client) -> CallTemplate:
        scope = client.context.scope
        template = self._templates.get(scope)
        if template is None or template.scope is not scope:
            if template or len(self._templates) >= _MOST_TEMPLATES:
                self._templates.clear()
            template = self._templates[scope] = self._make_template(client)
        return template

    def _make_template(self, client: Client) -> CallTemplate:
        code, options, scope = self._code, self._options, client.context.scope
        if inspect.iscoroutinefunction(code.function) or inspect.isasyncgenfunction(code.function):
            raise ValueError(
                f"'async def' cannot be used for the task {code.name}. Call asyncio.run() in a "
                "plain function, or make it a method of an actor."
            )
        is_generator = inspect.isgeneratorfunction(code.function)
        call = opt.call_options(code.name, options, is_generator=is_generator)
        function = code.export(client)
        reloads.report(client)
        name = options.get("name") or code.name
        needs = placement.needs(name, options, scope, default_cpus=1)
        has_history = options.get("enable_task_events") is not False
        return CallTemplate(
            scope=scope,
            name=name,
            label=TaskLabel(name, code.name, needs) if has_history else None,
            target=function.id,
            route=client.task_queues.find(needs, scope.depth),
            options=call,
            returns=max(1, call.num_returns if call else 1),
            retries=int(opt.get(options, "max_retries", _DEFAULT_RETRIES)),
            function=function,
            publication=function.publication,
            streams=call is not None and call.yields in opt.STREAMS,
        )


class _DecoratedFunction(RemoteFunction[R]):
    """One with an invocation decorator. It has its own class, so that others pay nothing."""

    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        submit, decorate = super().remote, getattr(self._code.function, INVOCATION_DECORATOR)
        return decorate(lambda args, kwargs: submit(*args, **kwargs))(args, kwargs)
