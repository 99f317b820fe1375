"""The state of the user's own modules, which a worker that imports them afresh would lack.

That is their plain data (globals, and attributes of their own classes and objects) and their random generators.
"""

import contextlib
import enum
import sys
import types
from collections.abc import Callable, Container, Iterator
from typing import Any

import numpy as np

from feedline.transport.generator_kinds import is_generator
from feedline.transport.graph import Hop, attributes, parts
from feedline.transport.plain import is_plain

Path = tuple[Hop, ...]

_DEEPEST, _MOST_ITEMS, _MOST_OBJECTS = 6, 256, 500  # of the search under one global
# Of installed libraries: those that loading code is known to set.
_LIBRARY_SWITCHES = {
    "PIL.Image": ("MAX_IMAGE_PIXELS",),
    "PIL.ImageFile": ("LOAD_TRUNCATED_IMAGES",),
    "PIL.PngImagePlugin": ("MAX_TEXT_CHUNK", "MAX_TEXT_MEMORY"),
}
_CODE = (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, enum.EnumMeta)
_INERT = (np.ndarray, str, bytes, int, float, type(None))
_BARREN = frozenset({*_CODE, *_INERT, bool})


def _walk(
    root: Path, value: Any, deepest: int, enters: Callable[[Any], bool], but: Container[type] = _CODE
) -> Iterator[tuple[Path, Any]]:
    """The value and, nearest first and within bounds, what lies in it. `enters` is asked after each is given."""
    pending, seen = [(root, value)], set[int]()
    for path, obj in pending:
        if issubclass(type(obj), _CODE):
            continue
        yield path, obj
        if len(path) < deepest and id(obj) not in seen and len(seen) < _MOST_OBJECTS and enters(obj):
            seen.add(id(obj))
            pending += (
                ((*path, hop), part)
                for hop, part in parts(obj, _MOST_ITEMS, but)
                if type(hop.name) is int or (type(hop.name) is str and hop.name[:2] != "__")
            )


def _globals(module: types.ModuleType) -> list[tuple[Path, Any]]:
    return [
        ((Hop(name),), value)
        for name, value in list(vars(module).items())
        if not issubclass(type(value), _CODE)
        and name[:2] != "__"
        and not (issubclass(type(value), type) and value.__module__ != module.__name__)
    ]


def plain_settings(module: types.ModuleType, own: Container[str], thorough: bool) -> Iterator[tuple[Path, Any]]:
    plain = False

    def enters(holder: Any) -> bool:
        kind = type(holder)
        is_own = (holder if issubclass(kind, type) else kind).__module__ in own
        return not plain and (is_own or kind in (dict, list, tuple) or kind.__module__ in ("types", "argparse"))

    for root, value in _globals(module):
        for path, obj in _walk(root, value, _DEEPEST if thorough else 2, enters):
            if plain := is_plain(obj):
                yield path, obj


def of_libraries() -> Iterator[tuple[str, Iterator[tuple[Path, Any]]]]:
    for name, switches in _LIBRARY_SWITCHES.items():
        if (module := sys.modules.get(name)) is not None:
            yield name, iter([((Hop(switch),), vars(module)[switch]) for switch in switches if switch in vars(module)])
    if (torch := sys.modules.get("torch")) is not None and hasattr(torch, "get_default_dtype"):
        yield "torch", iter([((), _TorchDefault(torch.get_default_dtype()))])


class _TorchDefault:
    """Unpickling it sets the default dtype."""

    def __init__(self, dtype: Any) -> None:
        self._dtype = dtype

    def __reduce__(self) -> tuple[Any, ...]:
        return sys.modules["torch"].set_default_dtype, (self._dtype,)


def generators_in(value: Any, root: Path = (), deepest: int = _DEEPEST) -> Iterator[tuple[Path, Any]]:
    def enters(obj: Any) -> bool:
        return not issubclass(type(obj), _INERT) and (obj is value or not issubclass(type(obj), type))

    for path, obj in _walk(root, value, deepest, enters, _BARREN):
        if type(obj) not in (dict, list, tuple) and is_generator(obj):
            yield path, obj


def module_generators(module: types.ModuleType, thorough: bool) -> Iterator[tuple[Path, Any]]:
    for root, value in _globals(module):
        yield from generators_in(value, root, _DEEPEST if thorough else 1)


def assign(module: types.ModuleType, path: Path, value: Any, refilled: dict[int, Any]) -> None:
    """Set a value, unless the place for it exists only in the user's process.

    A dict, list or set is refilled, for the sake of whatever else refers to it; but only once, as two names for one
    object here may stand for two objects there.
    """
    holder: Any = module
    if not path:  # unpickling the value has done all
        return
    with contextlib.suppress(AttributeError, LookupError, TypeError):
        for name, subscript in path[:-1]:
            holder = holder[name] if subscript else getattr(holder, name)
        name, subscript = path[-1]
        if type(value) in (dict, list, set):
            old = (
                (holder.get(name) if type(holder) is dict else holder[name])
                if subscript
                else attributes(holder).get(name)
            )
            if type(old) is type(value) and id(old) not in refilled:
                target: Any = refilled.setdefault(id(old), old)
                target.clear()
                target.extend(value) if type(value) is list else target.update(value)
                return
        if subscript:
            holder[name] = value
        else:
            (type if isinstance(holder, type) else object).__setattr__(holder, name, value)
