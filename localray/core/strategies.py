"""The values of the `scheduling_strategy` option."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from localray.core.labels import Rule, Rules, as_value_error, node_hex
from localray.core.text import check_name, check_text

if TYPE_CHECKING:
    from localray.calls.groups import PlacementGroup


@dataclass(eq=False)
class PlacementGroupSchedulingStrategy:
    """Run in one bundle of a placement group, or with the index -1 in any."""

    placement_group: PlacementGroup | Literal["default"] | None
    placement_group_bundle_index: int = -1
    placement_group_capture_child_tasks: bool | None = None


class NodeAffinitySchedulingStrategy:
    """Run on one node. If `soft`, run elsewhere when that node is dead or too small.

    Work waits while the node is full, unless it is told to spill to another node, or to fail.
    """

    def __init__(
        self,
        node_id: str,
        soft: bool,
        _spill_on_unavailable: bool = False,
        _fail_on_unavailable: bool = False,
    ) -> None:
        self.node_id = node_hex("node_id", node_id)
        if _spill_on_unavailable and not soft:
            raise ValueError("_spill_on_unavailable needs soft=True.")
        if _fail_on_unavailable and soft:
            raise ValueError("_fail_on_unavailable needs soft=False.")
        self.soft = soft
        self._spill_on_unavailable = _spill_on_unavailable
        self._fail_on_unavailable = _fail_on_unavailable


class _Operator:
    _NEGATED: ClassVar[bool] = False
    values: list[str] | None = None

    def _rule(self, key: str) -> Rule:
        return Rule(key, None if self.values is None else tuple(self.values), self._NEGATED)


class _ListOperator(_Operator):
    def __init__(self, *values: str) -> None:
        if not values:
            raise ValueError(f"{type(self).__name__}() needs at least one label value.")
        with as_value_error():
            for value in values:
                check_text(f"A value of {type(self).__name__}()", value)
        self.values = list(values)


class In(_ListOperator):
    """The label has one of these values."""


class NotIn(_ListOperator):
    """The label is missing, or has none of these values."""

    _NEGATED = True


class Exists(_Operator):
    """The node has the label."""


class DoesNotExist(_Operator):
    """The node lacks the label."""

    _NEGATED = True


class NodeLabelSchedulingStrategy:
    """Run on a node whose labels match `hard`, and where there is a choice, `soft` too."""

    def __init__(
        self, hard: dict[str, _Operator] | None, *, soft: dict[str, _Operator] | None = None
    ) -> None:
        if not hard and not soft:
            raise ValueError("NodeLabelSchedulingStrategy needs a rule in `hard` or in `soft`.")
        with as_value_error():
            self._hard = _rules("hard", hard)
            self._soft = _rules("soft", soft)


def _rules(name: str, operators: dict[str, _Operator] | None) -> Rules:
    if not isinstance(operators, dict | None):
        raise ValueError(f"{name} must be a dict such as {{'zone': In('a')}}, not {operators!r}.")
    for key, operator in (operators or {}).items():
        check_name(f"A key of {name}", key)
        if not isinstance(operator, _Operator):
            raise ValueError(
                f"{name}[{key!r}] must be In, NotIn, Exists or DoesNotExist, but got {operator!r}."
            )
    return tuple(operator._rule(key) for key, operator in (operators or {}).items())
