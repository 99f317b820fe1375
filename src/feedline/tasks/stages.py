"""The base of the nodes that do work on the elements of one child, such as a map or a batch.

A stage passes its child's traits on, so that the nodes above it and the engine can take the same short cuts. It is
`stable` only if it runs none of the user's code, which may fill one object again.
"""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from feedline.data.copying import copy_value
from feedline.data.failures import Failed
from feedline.tasks.context import TaskContext
from feedline.tasks.indexed import IndexedNode

Function = Callable[..., Any]


def is_async(function: Function) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


class Stage(IndexedNode):
    """A node over one child, whose traits it inherits."""

    def __init__(self, child: IndexedNode, name: str, runs_user_code: bool) -> None:
        self.child, self.name = child, name
        self.length, self.aligned, self.single = child.length, child.aligned, child.single
        self.grain, self.given, self.separable, self.leads = child.grain, child.given, child.separable, child.leads
        self.runs_user_code = runs_user_code or child.runs_user_code
        self.stable, self.expands = child.stable and not runs_user_code, child.expands
        self.least_positions = child.least_positions


def over_blocks(node: Stage) -> Stage:
    """`in_blocks` for a stage that keeps each element of its child in its place."""
    twin = copy.copy(node)
    twin.child = node.child.in_blocks()
    twin.blocks = twin.child.blocks
    return twin


def made_ahead(elements: Iterable[Any], stable: bool, context: TaskContext) -> list[Any]:
    """Elements that are wanted before their turn, to be handed on through `settled`.

    Each is copied unless it is `stable`. A failure among them waits for its turn, as it may belong to a later batch
    than the one under way.
    """
    with context.going_on():
        return list(elements if stable else map(copy_value, elements))


def settled(elements: list[Any], context: TaskContext) -> Iterator[Any]:
    """The elements, of which a failed one ends the batch under way if no sample may be skipped."""
    for element in elements:
        yield context.settle(element) if type(element) is Failed else element
