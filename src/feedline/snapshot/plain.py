"""Plain data: values that hold no behaviour and no resource, so that a copy is as good as the original."""

import collections
import dataclasses
import enum
import pathlib
import pickle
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
_HOLDERS = (tuple, collections.OrderedDict, collections.defaultdict, collections.Counter, types.SimpleNamespace)


class Discard:
    def write(self, data: Any) -> None:
        """A file for a pickler that is run only for its walk."""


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


def is_plain(value: Any, builtin_only: bool = False) -> bool:
    """With `builtin_only`, the value must also be made of types that the standard pickler sends well."""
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
