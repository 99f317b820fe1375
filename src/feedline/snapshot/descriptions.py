"""The form in which the state of the user's modules travels: what `module_state.py` writes and a worker reads.

A module is described as a tree of *nodes*, one for each global. A number, a string or None stands for itself. The kind
of any other node says how a worker is to come by the value:

- `Named` and `Same`: it finds the value, by an import or as the value of another node.
- `Function`, `Holder` and `Wrapper`: it keeps its own object, and brings the parts up to date one by one.
- `Literal` and `Pickled`: it keeps its own if that pickles to the same bytes, and otherwise unpickles.
- `Opaque`: it keeps its own if that looks the same, and otherwise has a `Missing`.

A node's `number` is the id that its value has in the user's process.
"""

import io
import sys
import types
from collections.abc import Container
from typing import Any, NamedTuple

from feedline.introspection import modules
from feedline.introspection.objects import ATOMS, parts
from feedline.pickling.pickler import Reduced
from feedline.randomness.kinds import has_random_state, is_key, random_state_of
from feedline.snapshot import handles, sentinels
from feedline.snapshot.pickler import SnapshotContext, SnapshotPickler

_MOST_LOOKED_AT = 1000  # items of one container, in `Looks`
# Of one global in a module that the pipeline's code doesn't lead to: a model there must not cost every pass.
_MOST_DISTANT_OBJECTS, _MOST_DISTANT_BYTES = 2000, 1 << 20


class Description(NamedTuple):
    """A module's globals, as two pickled dicts of nodes by name."""

    code: bytes  # its imports, and its functions and classes that hold no data; the same from pass to pass
    data: bytes  # all the others


class Same(NamedTuple):
    """The very object that an earlier node describes."""

    module: str
    number: int


class Named(NamedTuple):
    """What an import gives."""

    module: str
    name: str  # empty for the module itself


class Function(NamedTuple):
    """A function that uses the globals of one of the user's modules. Its members are its defaults, closure and
    attributes.
    """

    number: int
    home: str  # the module whose globals it uses
    code: bytes
    members: dict[Any, "Node"]


class Holder(NamedTuple):
    """A class, or an object that can't be pickled as a whole. The worker's own is updated in place."""

    number: int
    kind: str
    members: dict[Any, "Node"]
    reason: str  # why a worker that has none can't be sent one
    is_lazy: bool = False  # the user's code makes one when it finds none


class Wrapper(NamedTuple):
    """A tuple, a property, a static method or a class method."""

    kind: type
    parts: list["Node"]


class Literal(NamedTuple):
    """Data for which the standard pickler will do. See `plain.pickle_literal`."""

    number: int
    data: bytes


class Pickled(NamedTuple):
    """What wouldn't pickle to the same bytes in another process is kept outside, and compared apart."""

    number: int
    kind: str
    data: bytes
    arrays: range
    outside: list["Same | bytes | int"]  # other nodes, marshalled code, and the numbers of random generators
    homes: set[str]  # the modules that unpickling imports
    always_travels: bool
    left_out: dict[str, Any] | None = None  # attributes that are set after unpickling


class Looks(NamedTuple):
    """What can be compared of an object that can't be pickled."""

    kind: str
    items: dict[Any, "Looks"]
    attributes: dict[str, "Looks"]

    def matches(self, other: "Looks") -> bool:
        """An attribute that only one has doesn't count, as many are made on first use."""
        if self.kind != other.kind or self.items.keys() != other.items.keys():
            return False
        pairs = [(looks, other.items[key]) for key, looks in self.items.items()]
        pairs += (
            (looks, other.attributes[name]) for name, looks in self.attributes.items() if name in other.attributes
        )
        return all(mine.matches(theirs) for mine, theirs in pairs)


class Opaque(NamedTuple):
    """It can't be pickled, so only the worker's own will do, if that looks the same."""

    number: int
    looks: Looks | None  # None if it is known not to be the same
    reason: str
    is_lazy: bool


Atom = None | bool | int | float | complex | str | bytes | range
Node = Atom | Same | Named | Function | Holder | Wrapper | Literal | Pickled | Opaque


def kind_of(value: Any) -> str:
    """The name of a value's type, or of a class itself, which means the same in another process."""
    if issubclass(type(value), type):
        return f"class {value.__module__}.{value.__qualname__}"
    return f"{type(value).__module__}.{type(value).__qualname__}"


def looks_of(value: object, depth: int = 3) -> Looks:
    """Private attributes are left out: they hold caches and connections, which differ with use."""
    if type(value) in ATOMS:
        return Looks(repr(value), {}, {})
    looks = Looks(kind_of(value), {}, {})
    if depth and not issubclass(type(value), (types.ModuleType, *modules.CODE)):
        for (name, is_item), part in parts(value, _MOST_LOOKED_AT):
            if is_item and type(name) in (str, int):
                looks.items[name] = looks_of(part, depth - 1)
            elif not is_item and not str(name).startswith("_") and name not in ("pid", "fd"):
                looks.attributes[name] = looks_of(part, depth - 1)
    return looks


def outside(index: int) -> Any:
    """Stands in a pickle for an item of `Pickled.outside`. The worker's unpickler supplies its own."""
    raise NotImplementedError


class Refused(Exception):
    """The value can't travel, and the worker's own won't do in its place."""


class ValuePickler(SnapshotPickler):
    """Pickles one value, in the same way in the user's process and in a worker, whose pickles are compared.

    Args:
        context: What the pickles of this snapshot share.
        own: The user's modules that a worker can import.
        described: The ids of the objects that have nodes. They are kept outside of the pickle, and so keep their
            identity.
        is_distant: Raise `Refused` if the value turns out to be large.
    """

    def __init__(
        self, context: SnapshotContext, own: Container[str], described: Container[int], is_distant: bool = False
    ) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, context)
        self.outside: list[Any] = []
        self.holds_shared = False
        self._own, self._described, self._is_distant = own, described, is_distant
        self._root: Any = None
        self._objects = self._bytes = 0

    def pickle(self, value: object) -> bytes:
        """The value's pickle. Afterwards `outside` holds what was left out of it."""
        self._root = value
        self.dump(value)
        return self.file.getvalue()

    def reducer_override(self, obj: object) -> Reduced:
        self._objects += 1
        if self._is_distant and (self._objects > _MOST_DISTANT_OBJECTS or self._bytes > _MOST_DISTANT_BYTES):
            raise Refused("it is large, and the pipeline's code doesn't import its module by name")
        if issubclass(type(obj), getattr(sys.modules.get("ctypes"), "CDLL", ())):
            raise TypeError("it is a library that this process has loaded")  # and its pickle would hold an address
        is_described = id(obj) in self._described and obj is not self._root
        if is_described or type(obj) is types.CodeType or (has_random_state(obj) and not is_key(obj)):
            self.outside.append(obj)
            if issubclass(type(obj), type):  # it may inherit a generator from a library's class
                self.generators += random_state_of(obj)
            return outside, (len(self.outside) - 1,)
        self.holds_shared |= handles.is_shared(obj)
        return super().reducer_override(obj)

    def reduce_array(self, array: Any) -> Reduced:
        self._bytes += array.nbytes
        return super().reduce_array(array)

    def sentinel_name(self, obj: object) -> sentinels.Name | None:
        """A sentinel's own global can't be described as "what that global holds"."""
        name = super().sentinel_name(obj)
        if name is not None and obj is self._root and name[0] in self._own:
            return None
        return name

    def goes_by_name(self, function: object) -> bool:
        if function is self._root and function.__module__ in self._own:
            return False  # its name leads to the place that is being described
        return super().goes_by_name(function)

    def home_for(self, function: types.FunctionType) -> types.ModuleType | None:
        """A function of an own module shares that module's globals, which are described anyway."""
        module = modules.module_of(function)
        if module is not None and module.__name__ in self._own:
            return module
        return super().home_for(function)
