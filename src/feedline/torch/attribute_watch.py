"""Notices when making batches changes a dataset's attributes. No saved state holds those, so the user must be told."""

import io
import itertools
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.introspection.objects import attributes
from feedline.torch import stored
from feedline.torch.survey import Survey

Outliner = Callable[[Any], dict[str, Any]]

LOST = (
    "`{}` changes as batches are made, and neither a saved state nor a new worker has those changes. That is harmless "
    "if it is a cache. If samples depend on it, give the dataset state_dict() and load_state_dict()."
)

_KEEP_ONLY_THEIR_PLACE = ("torch.", "datasets.")  # in a pass, for their own snapshots
_MOST_WATCHED, _MOST_ITEMS = 64, 32  # objects, and the items of a container in one


class AttributeWatch:
    """Remembers the outlines of the objects that a survey has found, as they are when it is made."""

    def __init__(self, found: Survey, is_stream: bool) -> None:
        # A library's transforms note what they last did, which means nothing. In a stream its counters may.
        outlined: dict[str, tuple[Any, Outliner]] = {path: (each, _outline) for path, each in found.holders.items()}
        if is_stream:
            outlined |= {path: (each, _counters) for path, each in found.others.items()}
        self._watched = [
            (path, holder, outline, outline(holder))
            for path, (holder, outline) in itertools.islice(outlined.items(), _MOST_WATCHED)
            if not type(holder).__module__.startswith(_KEEP_ONLY_THEIR_PLACE)
        ]

    def changed(self) -> str | None:
        """The path of an attribute that is no longer as it was."""
        for path, holder, outline, before in self._watched:
            now = outline(holder)
            if now != before:
                return f"{path}.{next(name for name in {**now, **before} if now.get(name) != before.get(name))}"
        return None


class InlineWatch:
    """For a loader without workers. It looks only during passes, since between them the script changes what it likes.

    Args:
        look: Surveys the dataset.
        is_stream: A resume reads a stream again from the start of its pass, and so loses only what earlier passes did.
    """

    def __init__(self, look: Callable[[], Survey], is_stream: bool) -> None:
        self._look, self._is_stream = look, is_stream
        self._watch: AttributeWatch | None = None
        self._has_worked = False
        self._in_this_pass: str | None = None
        self.in_earlier_passes: str | None = None

    def before_pass(self) -> None:
        self.after_pass()
        found = self._look()
        if not self._has_worked:  # the dataset may set itself up, so only a stream's counters tell anything
            found = found._replace(holders={}, others=found.holders | found.others)
        self._watch = AttributeWatch(found, self._is_stream)

    def after_first_batch(self) -> None:
        if not self._has_worked:
            self._in_this_pass, self._has_worked = self._changed(), True
            self._watch = AttributeWatch(self._look(), self._is_stream)

    def after_pass(self) -> None:
        self.in_earlier_passes = self.in_earlier_passes or self._changed()
        self._watch = self._in_this_pass = None

    def lost(self) -> str | None:
        """An attribute that a resume from this moment would not bring back."""
        return self.in_earlier_passes or (None if self._is_stream else self._changed())

    def _changed(self) -> str | None:
        return self._in_this_pass or (self._watch.changed() if self._watch else None)


def _outline(holder: Any) -> dict[str, Any]:
    """Plain data that differs if an attribute was replaced or, where that is quick to see, changed in place."""
    return {name: _glance(value, 2) for name, value in attributes(holder).items() if name not in stored.EPOCH_NAMES}


def _counters(holder: Any) -> dict[str, Any]:
    found = attributes(holder).items()
    return {name: value for name, value in found if type(value) is int and name not in stored.EPOCH_NAMES}


def _glance(value: Any, depth: int) -> Any:
    kind = type(value)
    if kind in (int, str, bool, type(None)):
        return value
    if kind is float:
        return value.hex()
    if issubclass(kind, dict | list | set | deque):
        items = value.values() if issubclass(kind, dict) else value
        is_small = depth and len(value) <= _MOST_ITEMS
        return [_glance(item, depth - 1) for item in items] if is_small else len(value)
    if kind is np.ndarray and value.size <= _MOST_ITEMS:
        return value.tobytes()
    if hasattr(kind, "__next__") and not issubclass(kind, io.IOBase):
        return object()  # an iterator doesn't show its place, and so is taken to have moved
    return _Same(value)


class _Same:
    """Equal to another only if both hold the very same object. Holding it keeps its address from being used again."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._value is self._value
