"""Obeys the reducers that libraries and users give to `multiprocessing.reduction.register`, as torch's workers do.

Such a reducer may hand over a descriptor with `DupFd`, which asks the process that is being started how to pass it on.
A snapshot goes to many workers, so that role is played here, and each worker borrows its own copy (`lending.py`).
"""

import sys
from typing import NamedTuple

from feedline import frameworks
from feedline.introspection import modules
from feedline.pickling.pickler import Reduced
from feedline.snapshot import lending
from feedline.snapshot.lending import Descriptor, Loan

_HAVE_OWN_RULES = (
    "builtins",
    "functools",
    "multiprocessing",
    "socket",
    *frameworks.ADAPTERS,
)  # by their types' packages


class _LentDescriptor(NamedTuple):
    """What `DupFd` gives."""

    loan: Loan

    def detach(self) -> int:
        return self.loan.descriptor()


class _Starting:
    """Stands for the process that `multiprocessing` is about to start."""

    def duplicate_for_child(self, descriptor: int) -> Descriptor:
        return Descriptor.duplicate(descriptor)

    def DupFd(self, copy: Descriptor) -> _LentDescriptor:
        return _LentDescriptor(lending.lend(copy, lambda: copy))


def reduce(obj: object) -> Reduced:
    """What the reducer that is registered for the object's class gives, or NotImplemented if there is none."""
    pickler = modules.namespace_of(sys.modules.get("multiprocessing.reduction")).get("ForkingPickler")
    reducer = None if pickler is None else pickler._extra_reducers.get(type(obj))
    if reducer is None or sys.platform == "win32" or type(obj).__module__.partition(".")[0] in _HAVE_OWN_RULES:
        return NotImplemented
    context = sys.modules["multiprocessing.context"]
    before = context.get_spawning_popen()
    context.set_spawning_popen(_Starting())
    try:
        return reducer(obj)
    finally:
        context.set_spawning_popen(before)
