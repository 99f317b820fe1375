"""The base of the steps that do work on the elements of one child, such as a map or a batch."""

import inspect
from collections.abc import Callable
from typing import Any

from feedline.pipeline.steps import Step

Function = Callable[..., Any]


def is_async(function: Function) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


class Stage(Step):
    """A step over one child, whose traits it inherits."""

    def __init__(self, child: Step, name: str, runs_user_code: bool) -> None:
        self.child, self.name = child, name
        self.length, self.aligned, self.single = child.length, child.aligned, child.single
        self.grain, self.given, self.separable, self.leads = child.grain, child.given, child.separable, child.leads
        self.runs_user_code = runs_user_code or child.runs_user_code
        self.steady, self.expands = child.steady and not runs_user_code, child.expands
