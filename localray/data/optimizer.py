"""Moves filters, limits and the choice of columns towards the sources, as far as nodes allow."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce

from localray.data import planning
from localray.data.context import DataContext
from localray.data.flow import Flow, Spread
from localray.data.nodes import Filter, Limit
from localray.data.plan import Node


def optimize(node: Node, context: DataContext) -> Node:
    node = _push_filters(node, set())
    if not skips_inputs(context):
        node = _push_limits(node)
    return node.push_columns(None)


def physical(node: Node, context: DataContext) -> Flow:
    return optimize(node, context).lower().then(Spread())


def skips_inputs(context: DataContext) -> bool:
    """If so, only a run can tell how many rows a node gives."""
    return bool(context.max_bad_rows or context.max_bad_files or context.max_errored_blocks)


def explain(node: Node, context: DataContext) -> str:
    sections = {
        "Logical Plan": node_lines(node),
        "Logical Plan (Optimized)": node_lines(optimize(node, context)),
        "Physical Plan (Optimized)": _flow_lines(physical(node, context)),
    }
    return "\n\n".join(
        "\n".join([f"-------- {title} --------", *lines]) for title, lines in sections.items()
    )


def node_lines(node: Node, depth: int = 0) -> Iterator[str]:
    yield _indented(str(node), depth)
    for each in node.inputs:
        yield from node_lines(each, depth + 1)


def _flow_lines(flow: Flow, depth: int = 0) -> Iterator[str]:
    stages = planning.fuse(flow)
    for offset, stage in enumerate(reversed(stages)):
        limit = "" if stage.limit is None else f", to {stage.limit} rows"
        yield _indented(f"{'Actors' if stage.pool else 'Tasks'}[{stage}]{limit}", depth + offset)
    prepared = [each for stage in stages for step in stage.transforms for each in step.inputs]
    for each in (*flow.inputs, *prepared):
        yield from _flow_lines(each, depth + len(stages))


def _indented(text: str, depth: int) -> str:
    return f"{'   ' * (depth - 1)}+- {text}" if depth else text


def _push_filters(node: Node, settled: set[Node]) -> Node:
    """`settled` are the subtrees in which no filter can move, so that none is visited again."""
    if node not in settled:
        node = node.with_inputs(*(_push_filters(each, settled) for each in node.inputs))
        settled.add(node := _push_filter(node, settled))
    return node


def _push_filter(node: Node, settled: set[Node]) -> Node:
    """Two filters never trade places, because the first may guard the second against an error."""
    if not isinstance(node, Filter) or node.predicate._has_udf():
        return node
    below, left = node.input, []
    for part in node.predicate._conjuncts():
        if pushed := below.push_filter(part):
            below = pushed
        else:
            left.append(part)
    if below is node.input:
        return node
    below = _push_filters(below, settled)
    return replace(node, input=below, predicate=reduce(operator.and_, left)) if left else below


def _push_limits(node: Node) -> Node:
    if isinstance(node, Limit) and (pushed := node.input.push_limit(node.rows)):
        if isinstance(pushed, Limit):
            return _push_limits(pushed)
        node = replace(node, input=pushed)
    return node.with_inputs(*map(_push_limits, node.inputs))
