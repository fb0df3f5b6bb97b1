"""The nodes that `.bind()` makes. Executing one submits its call, after those that it needs."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Sequence
from types import FunctionType, ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn

from localray.calls import options as opt
from localray.client import portability
from localray.client.objects.pickling import PLAIN, PROTOCOL, Pickler
from localray.client.refs import Entry
from localray.core.text import suggestion

if TYPE_CHECKING:
    from localray.calls.interface import ClassInterface

Results = dict[int, Any]  # By the id() of each node that has been executed.


class DAGNode:
    """A call that has yet to be made. Nodes among its arguments, at any depth, become refs."""

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any], *after: DAGNode) -> None:
        # Each argument, with the nodes in it.
        self._args = [(value, _nodes_in(value)) for value in args]
        self._kwargs = {name: (value, _nodes_in(value)) for name, value in kwargs.items()}
        found = [node for _, nodes in (*self._args, *self._kwargs.values()) for node in nodes]
        self._needs = [*found, *after]
        self._uuid = os.urandom(16).hex()

    def get_args(self) -> tuple[Any, ...]:
        """The arguments that were bound by position."""
        return tuple(value for value, _ in self._args)

    def get_kwargs(self) -> dict[str, Any]:
        """The arguments that were bound by name."""
        return {name: value for name, (value, _) in self._kwargs.items()}

    def get_options(self) -> dict[str, Any]:
        """The options of its call."""
        return {}

    def get_stable_uuid(self) -> str:
        """An id of this node, which its copies share."""
        return self._uuid

    def execute(self, /, *args: Any, **kwargs: Any) -> Any:
        """Submit the graph, with these as its InputNode, and return what `.remote()` would."""
        nodes = list(self._upstream())
        inputs = [node for node in nodes if isinstance(node, InputNode)]
        if len(inputs) > 1:
            raise ValueError(
                "Each DAG should only have one unique InputNode. For several inputs, use its "
                "parts: `inp[0]`, `inp[1]`, `inp.name`."
            )
        if inputs and not inputs[0]._was_entered:
            portability.note_refused("an InputNode outside a `with`")
        given = args[0] if len(args) == 1 and not kwargs else DAGInputData(*args, **kwargs)
        results: Results = {id(node): given for node in inputs}
        for node in nodes:
            results[id(node)] = node._run(results)
        return results[id(self)]

    def experimental_compile(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "Compiled graphs are outside localray. Call .execute() on the graph itself, or hand "
            "the program to Ray with LOCALRAY_ENGINE=ray."
        )

    def with_tensor_transport(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.experimental_compile()

    def _run(self, results: Results) -> Any:
        raise NotImplementedError

    def _call(self, target: Any, results: Results) -> Any:
        args = [_fill(*argument, results) for argument in self._args]
        kwargs = {name: _fill(*argument, results) for name, argument in self._kwargs.items()}
        return target.remote(*args, **kwargs)

    def _upstream(self) -> Iterator[DAGNode]:
        """Each node once, after all that it needs. It does not recurse: chains may be long."""
        seen = {id(self)}
        path = [(self, iter(self._needs))]
        while path:
            node, needs = path[-1]
            if (need := next(needs, None)) is None:
                path.pop()
                yield node
            elif id(need) not in seen:
                seen.add(id(need))
                path.append((need, iter(need._needs)))


class _CallNode(DAGNode):
    def __init__(
        self, target: Any, args: Sequence[Any], kwargs: dict[str, Any], *after: DAGNode
    ) -> None:
        super().__init__(args, kwargs, *after)
        self._target = target

    def get_options(self) -> dict[str, Any]:
        return dict(getattr(self._target, "_options", {}))

    def _run(self, results: Results) -> Any:
        return self._call(self._target, results)


class FunctionNode(_CallNode):
    """A call of a remote function."""


class ClassMethodNode(_CallNode):
    """A call of an actor's method."""

    def get_method_name(self) -> str:
        """The name of the method that it calls."""
        name: str = self._target._name
        return name


class ClassNode(_CallNode):
    """An actor, which each execution starts anew: `node.method.bind(...)`.

    As in Ray, executing one of its calls first makes all those that were bound before it.
    """

    def __init__(
        self, cls: Any, interface: ClassInterface, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        super().__init__(cls, args, kwargs)
        self._interface = interface
        self._latest: DAGNode = self  # What its next call must follow.
        if any(isinstance(node, InputNode) for node in self._upstream()):
            raise ValueError(
                f"An InputNode cannot be an argument of the constructor of {interface.name}. Pass "
                "it to a method."
            )

    def __getattr__(self, name: str) -> _UnboundMethod:
        if name.startswith("__") and name not in _BUILT_IN_METHODS:
            raise AttributeError(name)
        cls = self._interface
        if name not in cls.methods:
            public = (method for method in cls.methods if not method.startswith("_"))
            raise AttributeError(f"{cls.name} has no method {name!r}. {suggestion(name, public)}")
        return _UnboundMethod(self, name, {})


_BUILT_IN_METHODS = ("__call__", "__ray_call__", "__ray_ready__")


class _UnboundMethod:
    def __init__(self, actor: ClassNode, name: str, options: opt.Options) -> None:
        self.actor = actor
        self._name = name
        self._options = options

    def bind(self, /, *args: Any, **kwargs: Any) -> ClassMethodNode:
        actor = self.actor
        actor._interface.signatures[self._name].check(args, kwargs)
        node = actor._latest = _LaterMethodNode(self, args, kwargs, actor._latest)
        return node

    def options(self, **options: Any) -> _UnboundMethod:
        opt.validate_for_method(options)
        return _UnboundMethod(self.actor, self._name, {**self._options, **options})

    def remote(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise AttributeError(
            f".remote() cannot be used on a bound actor, which does not exist yet. Use "
            f"{self._name}.bind(), or start the actor with .remote()."
        )


class _LaterMethodNode(ClassMethodNode):
    """A call to an actor that the graph itself starts."""

    def _run(self, results: Results) -> Any:
        method = getattr(results[id(self._target.actor)], self.get_method_name())
        options = self.get_options()
        return self._call(method.options(**options) if options else method, results)


class _OutputNode(ClassMethodNode):
    """One of the several results of a call, which is the `target`."""

    def __init__(self, call: DAGNode, position: int) -> None:
        super().__init__(call, (), {}, call)
        self._position = position

    def get_method_name(self) -> str:
        name: str = self._target.get_method_name()
        return name

    def _run(self, results: Results) -> Any:
        return results[id(self._target)][self._position]


def outputs_of(call: ClassMethodNode, num_returns: object) -> Any:
    if isinstance(num_returns, int) and num_returns > 1:
        return tuple(_OutputNode(call, position) for position in range(num_returns))
    return call


class MultiOutputNode(DAGNode):
    """Joins several nodes into one graph, whose `execute` returns a list of refs.

    `other_args_to_resolve` has no effect.
    """

    def __init__(
        self,
        args: list[DAGNode] | tuple[DAGNode, ...],
        other_args_to_resolve: dict[str, Any] | None = None,
    ) -> None:
        if not isinstance(args, list | tuple):
            raise ValueError(f"MultiOutputNode takes a list of nodes, but got {type(args)}.")
        super().__init__(args, {})

    def _run(self, results: Results) -> Any:
        return [_fill(*argument, results) for argument in self._args]


class InputNode(DAGNode):
    """Stands for what `execute` is given: `with InputNode() as inp`.

    Of several arguments, `inp[0]` is the first, and `inp.x` or `inp["x"]` the one named x. Of a
    single one, they are its items and attributes. `input_type` has no effect.
    """

    __iter__ = None  # Or `a, b = inp` would count on for ever through __getitem__.

    def __init__(self, *, input_type: object = None) -> None:
        super().__init__((), {})
        self._was_entered = False

    def __enter__(self) -> InputNode:
        self._was_entered = True
        return self

    def __exit__(self, *exc_info: object) -> None:
        return None

    def __getitem__(self, key: int | str) -> InputAttributeNode:
        return InputAttributeNode(self, key, is_item=True)

    def __getattr__(self, name: str) -> InputAttributeNode:
        if name.startswith("__"):
            raise AttributeError(name)
        return InputAttributeNode(self, name, is_item=False)

    def _run(self, results: Results) -> Any:
        return results[id(self)]


class InputAttributeNode(DAGNode):
    """A part of the input."""

    def __init__(self, whole: InputNode, key: Any, *, is_item: bool) -> None:
        super().__init__((), {}, whole)
        self._key = key
        self._is_item = is_item

    def _run(self, results: Results) -> Any:
        whole = results[id(self._needs[0])]
        if self._is_item or isinstance(whole, DAGInputData):
            return whole[self._key]
        return getattr(whole, self._key)


class DAGInputData:
    """The arguments of `execute`, unless it has just one: by position, or by name."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self._args = args
        self._kwargs = kwargs

    def __getitem__(self, key: int | str) -> Any:
        try:
            return self._args[key] if isinstance(key, int) else self._kwargs[key]
        except LookupError as error:
            raise type(error)(
                f"The graph uses the input {key!r}, but execute() got {len(self._args)} by "
                f"position and {list(self._kwargs)} by name."
            ) from None


class _Finder(Pickler):
    """Sees into any object that can be an argument, by pickling it to nowhere."""

    def __init__(self) -> None:
        super().__init__(SimpleNamespace(write=id), PROTOCOL, lambda buffer: False)
        self.nodes: list[DAGNode] = []

    def persistent_id(self, obj: object) -> int | None:
        if isinstance(obj, DAGNode):
            self.nodes.append(obj)
        return 0 if isinstance(obj, _NOT_LOOKED_INTO) else None


_NOT_LOOKED_INTO = (DAGNode, Entry, type, FunctionType, ModuleType)


def _nodes_in(value: object) -> list[DAGNode]:
    if type(value) in PLAIN:
        return []
    finder = _Finder()
    try:
        finder.dump(value)
    except Exception:
        pass  # The call fails for the same reason, and names the culprit.
    return finder.nodes


def _fill(value: object, nodes: list[DAGNode], results: Results) -> object:
    """A copy of `value`, with each of its nodes replaced by its result."""
    return copy.deepcopy(value, {id(node): results[id(node)] for node in nodes}) if nodes else value
