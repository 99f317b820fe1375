"""The base of the nodes that do work on the elements of one child, such as a map or a batch."""

import inspect
from collections.abc import Callable
from typing import Any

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
