"""The settings of an object that its `__getstate__` leaves out. A worker's own would keep those of the import.

A `__getstate__` that drops a connection often drops the settings beside it too, and `__setstate__` starts over from the
defaults. For a global of the user's, those attributes are sent beside the pickle and set afterwards. The class's
bytecode is read to tell a setting from what its own methods keep.
"""

import functools
import types
from typing import Any

from feedline.introspection.code import all_instructions
from feedline.introspection.objects import ATOMS, attributes

_MAKERS = ("__init__", "__post_init__", "__setstate__")


def settings_left_out(obj: object) -> dict[str, Any]:
    """Public numbers and strings that no method changes. What one does change, such as `is_open`, is each process's."""
    if type(getattr(type(obj), "__getstate__", None)) is not types.FunctionType:
        return {}
    state = obj.__getstate__()
    if type(state) is not dict:
        return {}
    return {
        name: value
        for name, value in attributes(obj).items()
        if type(value) in ATOMS and name not in state and name[:1] != "_" and not _is_managed(type(obj), name)
    }


def _is_managed(cls: type, name: str) -> bool:
    for base in cls.__mro__:
        for key, method in vars(base).items():
            function = method.fget if type(method) is property else getattr(method, "__wrapped__", method)
            if type(function) is not types.FunctionType:
                continue
            code = function.__code__
            # What is made from a call, as `self.pid = os.getpid()`, may be meant to differ.
            if name in _stored(code, only_results=key in _MAKERS):
                return True
    return False


@functools.lru_cache(maxsize=1024)
def _stored(code: types.CodeType, only_results: bool) -> frozenset[str]:
    """The attributes that the code assigns to, or those that it assigns the result of a call to."""
    names, has_called = set(), False
    for instruction in all_instructions(code):
        if instruction.opname == "STORE_ATTR" and (has_called or not only_results):
            names.add(instruction.argval)
        if instruction.opname.startswith(("CALL", "STORE", "POP_TOP")):
            has_called = instruction.opname.startswith("CALL")
    return frozenset(names)
