"""Plain data: values that hold no behaviour and no resource, so that a copy is as good as the original.

There are three degrees. An *atom* is a number, a string or None. A *literal* is built-in containers of those. *Plain*
data may also hold arrays, paths, dates, enums and dataclasses.
"""

import collections
import copyreg
import dataclasses
import enum
import io
import logging
import pathlib
import pickle
import re
import types
from typing import Any

import numpy as np

from feedline.snapshot.handles import is_shared
from feedline.tensors import is_plain_tensor

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range})
_VALUES = (enum.Enum, pathlib.PurePath, np.generic, np.dtype, slice, complex, range)
_VALUE_MODULES = frozenset({"datetime", "decimal", "fractions", "uuid"})
_BUILTIN_MODULES = _VALUE_MODULES | {"builtins", "collections", "pathlib", "numpy"}
_BEHAVIOUR = (property, classmethod, staticmethod, types.GetSetDescriptorType, types.MemberDescriptorType)
_COMPILE_PATTERN = copyreg.dispatch_table[re.Pattern](re.compile(""))[0]  # what unpickles a pattern
_HOLDERS = (tuple, collections.OrderedDict, collections.defaultdict, collections.Counter, types.SimpleNamespace)


class Discard:
    """A file for a pickler that is run only for its walk."""

    def write(self, data: object) -> None:
        """Keep nothing."""


class _Inspector(pickle.Pickler):
    """The C pickler is the fastest walk there is over a large structure of built-in types."""

    builtin_only = False

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if obj is list:
            return NotImplemented
        if self.builtin_only and kind.__module__.partition(".")[0] not in _BUILTIN_MODULES:
            raise pickle.PicklingError
        if is_shared(obj):
            raise pickle.PicklingError
        if issubclass(kind, _VALUES) or kind.__module__ in _VALUE_MODULES or is_plain_tensor(obj):
            return list, ()
        if kind is np.ndarray or kind is np.memmap:
            return list, (obj.ravel().tolist() if obj.dtype.hasobject else (),)
        if issubclass(kind, _HOLDERS) or dataclasses.is_dataclass(kind) or kind.__module__ == "argparse":
            items = list(obj.items()) if isinstance(obj, dict) else list(obj) if isinstance(obj, tuple) else []
            fields = dataclasses.fields(obj) if dataclasses.is_dataclass(kind) else ()
            items += [getattr(obj, "__dict__", None), *(getattr(obj, field.name, None) for field in fields)]
            return list, (), None, iter(items)
        raise pickle.PicklingError


def is_plain(value: object, builtin_only: bool = False) -> bool:
    """Whether the value is plain data through and through.

    Args:
        value: Any object.
        builtin_only: It must also be made of types that the standard pickler sends well.
    """
    if type(value) in ATOMS:
        return True
    if issubclass(type(value), _BEHAVIOUR):
        return False
    inspector = _Inspector(Discard(), pickle.HIGHEST_PROTOCOL)
    inspector.builtin_only = builtin_only
    try:
        inspector.dump(value)
    except Exception:
        return False
    return True


class _LiteralPickler(pickle.Pickler):
    """The C pickler asks about no built-in container, number or string. Of all else, this allows two kinds."""

    def reducer_override(self, obj: object) -> Any:
        if type(obj) in (logging.Logger, re.Pattern) or obj is logging.getLogger or obj is _COMPILE_PATTERN:
            return NotImplemented
        raise pickle.PicklingError


def pickle_literal(value: object) -> bytes | None:
    """The pickle of a value that is made only of built-in containers and atoms, loggers and patterns, or else None.

    Most data in a module's globals is of this kind. It needs none of a snapshot's rules, which cost five times as much.
    """
    file = io.BytesIO()
    try:
        _LiteralPickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    except (pickle.PicklingError, RuntimeError):  # it is nested too deeply, or another thread is changing it
        return None
    return file.getvalue()
