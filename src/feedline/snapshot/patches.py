"""The user's patches: attributes of installed modules and of their classes whose code the user has replaced.

A library's state can't be copied as a whole, since most of what differs from a fresh import is addresses and caches.
But a function or class of the user's inside a library is there on purpose. So every installed module is searched for
those, and in later passes only the modules whose stamp has moved. `assignments.py` adds the patches whose value is a
library's own code.

`original` and the functions after it are for a worker. It notes what each patch replaces, since a patch may call that,
and since the next snapshot may no longer have the patch.
"""

import atexit
import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from feedline.introspection import changes, modules
from feedline.introspection.objects import attributes, namespace_of_class
from feedline.snapshot import assignments

_HEAP_TYPE = 1 << 9  # the flag of a class whose attributes can be set
_NOT_SEARCHED = ("sys", "feedline", "IPython", "ipykernel")  # they hold the user's functions for other reasons
_ABSENT = object()
_NEVER_PATCHES = frozenset(
    {str, int, float, bool, type(None), tuple, list, dict, types.ModuleType, types.BuiltinFunctionType}
    | {types.GetSetDescriptorType, types.MemberDescriptorType, types.MethodDescriptorType, types.WrapperDescriptorType}
)


class Place(NamedTuple):
    """Where a patch stands: in a module, or in a class of that module."""

    module: str
    cls: str | None  # the name of a class in it
    attribute: str

    def __str__(self) -> str:
        return ".".join(filter(None, self))

    def holder(self) -> Any:
        """The module or class, which must have been imported."""
        module = sys.modules[self.module]
        return module if self.cls is None else getattr(module, self.cls)


class _Search(NamedTuple):
    """What a module held when it was last searched."""

    module: object  # held, so that its id stays in use
    read_stamp: Callable[[], bytes]  # of its namespace and those of its classes
    stamp: bytes
    found: list[Place]


_searches: dict[int, _Search] = {}  # by the module's id
_originals: dict[Place, tuple[Any, Any]] = {}  # in a worker: what the holder itself had, and what it showed
atexit.register(_searches.clear)  # or the modules would outlive the objects that need them for `__del__`


def find(own: Iterable[str]) -> dict[Place, Any]:
    """Every patch in this process, by its place. `own` names the user's modules."""
    users = {*own, *modules.MAIN}
    found = {}
    for name, module in sys.modules.copy().items():
        if name in users:
            continue
        search = _searches.get(id(module))
        if search is None or search.stamp != search.read_stamp():
            if name.partition(".")[0] in _NOT_SEARCHED:
                continue
            search = _searches[id(module)] = _search(name, module, users)
        for place in search.found:
            with contextlib.suppress(KeyError, AttributeError):
                found[place] = vars(place.holder())[place.attribute]
    for holder, attribute in assignments.to_libraries(users):
        assigned = _place_of(holder, attribute)
        if assigned is not None and assigned.module not in users:
            found[assigned] = vars(holder)[attribute]
    return found


def _place_of(holder: Any, attribute: str) -> Place | None:
    """The place of an attribute, if a worker can find its holder by name."""
    if issubclass(type(holder), type):
        place = Place(holder.__module__, holder.__name__, attribute)
    else:
        place = Place(holder.__name__, None, attribute)
    is_found = modules.look_up(place.module, place.cls or "") is holder
    return place if is_found and place.module.partition(".")[0] not in _NOT_SEARCHED else None


def _search(name: str, module: object, users: set[str]) -> _Search:
    namespace = modules.namespace_of(module)
    if isinstance(file := namespace.get("__file__"), str) and modules.is_own_path(file):
        return _Search(module, bytes, b"", [])  # an extension beside the user's code, which imports from that
    holders: dict[str | None, changes.Namespace] = {None: namespace}
    for key, value in namespace.copy().items():
        if issubclass(type(value), type) and type.__getattribute__(value, "__flags__") & _HEAP_TYPE:
            members = namespace_of_class(value)
            if members.get("__module__") == name:
                holders[key] = members
    read_stamp = changes.stamper(list(holders.values()))
    search = _Search(module, read_stamp, read_stamp(), [])
    for cls, members in holders.items():
        for key, value in members.copy().items():
            if type(value) not in _NEVER_PATCHES and _is_patch(value, users) and key != "_":  # a prompt's last result
                search.found.append(Place(name, cls, key))
    return search


def _is_patch(value: Any, users: set[str]) -> bool:
    """Whether the value's code is in one of these modules, also if it is wrapped as a method or a property."""
    kind = type(value)
    if kind is types.FunctionType:
        if value.__globals__.get("__name__") in users:
            return True
        wrapped = getattr(value, "__wrapped__", None)
        return type(wrapped) is types.FunctionType and wrapped.__globals__.get("__name__") in users
    if kind in (staticmethod, classmethod, types.MethodType):
        return _is_patch(value.__func__, users)
    if kind is property:
        return _is_patch(value.fget, users)
    if kind is functools.partial or kind is functools.partialmethod:
        # As in `np.load = partial(np.load, allow_pickle=True)`, it may only have taken its function's place.
        return _is_patch(value.func, users) or _under_its_name(value.func) is value
    if issubclass(kind, type):
        return _is_named(namespace_of_class(value).get("__module__"), users)
    if callable(value) and _is_named(kind.__module__, users):
        return True
    if not hasattr(kind, "__get__"):
        return False
    # A library's descriptor around the user's code, as for the accessors of pandas, xarray and polars.
    return any(issubclass(type(part), modules.CODE) and _is_patch(part, users) for part in attributes(value).values())


def _is_named(module_name: object, users: set[str]) -> bool:
    return type(module_name) is str and module_name in users


def _under_its_name(function: object) -> Any:
    if not (isinstance(getattr(function, "__module__", None), str) and hasattr(function, "__qualname__")):
        return None
    return modules.look_up(function.__module__, function.__qualname__)


def place_of_original(obj: object, patches: dict[Place, Any]) -> Place | None:
    """A patch often calls the function or class that it replaced, which its name no longer leads to."""
    if not callable(obj) or modules.is_users_module(type(obj).__module__):
        return None
    name = getattr(obj, "__name__", None)
    for place, patch in patches.items():
        if place.attribute != name or obj is patch or _is_patch(obj, {*modules.own_modules(), *modules.MAIN}):
            continue
        if getattr(obj, "__module__", "") is None or _under_its_name(obj) is patch:
            return place
    return None


def original(place: Place) -> Any:
    """What stood in this place before any patch."""
    __import__(place.module)
    note_original(place)
    return _originals[place][1]


def note_original(place: Place) -> None:
    """Before any module of the user's can patch it while it is imported."""
    if place not in _originals:
        holder = place.holder()
        _originals[place] = vars(holder).get(place.attribute, _ABSENT), getattr(holder, place.attribute, None)


def apply(place: Place, patch: object) -> None:
    """Put a patch in its place."""
    note_original(place)
    setattr(place.holder(), place.attribute, patch)


def undo_all() -> None:
    """Take back the last snapshot's patches."""
    for place, (own, _) in _originals.items():
        if own is not _ABSENT:
            setattr(place.holder(), place.attribute, own)
        elif place.attribute in vars(place.holder()):
            delattr(place.holder(), place.attribute)
