"""Describes the user's own modules as they are now, so that a worker can bring its fresh import of them up to date.

A description is a tree of the nodes below, in which a number, a string or None stands for itself. Nobody here knows
what has changed: the worker compares each node with what it has (`module_restorer.py`), and replaces what differs.
"""

import abc
import argparse
import atexit
import contextvars
import enum
import io
import logging
import marshal
import pickle
import re
import sys
import threading
import types
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from feedline.introspection import modules, origins
from feedline.introspection.changes import CodeStamp
from feedline.introspection.objects import parts
from feedline.pickling.pickler import Reduced
from feedline.randomness.kinds import has_random_state, is_jax_key, random_state_of
from feedline.snapshot import handles, members, sentinels, unchanged
from feedline.snapshot.first_use import is_filled_on_first_use
from feedline.snapshot.left_out import settings_left_out
from feedline.snapshot.pickler import SnapshotContext, SnapshotPickler, has_borrowed_name
from feedline.snapshot.plain import ATOMS, is_plain, pickle_literal

Node = Any  # one of the classes below, or an atom
Own = dict[str, types.ModuleType]  # the user's modules that a worker can import

_LONGEST_TUPLE, _MOST_MEMBERS, _DEEPEST = 16, 1000, 8  # of what is described part by part
# Of one global in a module that the pipeline's code doesn't lead to: a model there must not cost every pass.
_MOST_DISTANT_OBJECTS, _MOST_DISTANT_BYTES = 2000, 1 << 20
_CODE = (type, types.FunctionType, types.BuiltinFunctionType)
_RECORDS = (object, argparse.Namespace, types.SimpleNamespace)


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
    number: int
    home: str  # the module whose globals it uses
    code: bytes
    members: dict[Any, Node]


class Holder(NamedTuple):
    """A class, or an object that can't be pickled as a whole. The worker's own is updated in place."""

    number: int
    kind: str
    members: dict[Any, Node]
    reason: str  # why a worker that has none can't be sent one
    is_lazy: bool = False  # the user's code makes one when it finds none


class Wrapper(NamedTuple):
    """A tuple, a property, a static method or a class method."""

    kind: type
    parts: list[Node]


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


def kind_of(value: Any) -> str:
    if issubclass(type(value), type):
        return f"class {value.__module__}.{value.__qualname__}"
    return f"{type(value).__module__}.{type(value).__qualname__}"


def looks_of(value: Any, depth: int = 3) -> Looks:
    """Private attributes are left out: they hold caches and connections, which differ with use."""
    if type(value) in ATOMS:
        return Looks(repr(value), {}, {})
    looks = Looks(kind_of(value), {}, {})
    if depth and not issubclass(type(value), (types.ModuleType, *_CODE)):
        for (name, is_item), part in parts(value, _MOST_MEMBERS):
            if is_item and type(name) in (str, int):
                looks.items[name] = looks_of(part, depth - 1)
            elif not is_item and not str(name).startswith("_") and name not in ("pid", "fd"):
                looks.attributes[name] = looks_of(part, depth - 1)
    return looks


def outside(index: int) -> Any:
    """Stands in a pickle for an item of `Pickled.outside`. The worker's unpickler supplies its own."""
    raise NotImplementedError


class _Refused(Exception):
    """The value can't travel, and the worker's own won't do in its place."""


class ValuePickler(SnapshotPickler):
    """Pickles one value, in the same way in the user's process and in a worker, whose pickles are compared."""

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

    def pickle(self, value: Any) -> bytes:
        self._root = value
        self.dump(value)
        return self.file.getvalue()

    def reducer_override(self, obj: Any) -> Reduced:
        self._objects += 1
        if self._is_distant and (self._objects > _MOST_DISTANT_OBJECTS or self._bytes > _MOST_DISTANT_BYTES):
            raise _Refused("it is large, and the pipeline's code doesn't import its module by name")
        if issubclass(type(obj), getattr(sys.modules.get("ctypes"), "CDLL", ())):
            raise TypeError("it is a library that this process has loaded")  # and its pickle would hold an address
        is_described = id(obj) in self._described and obj is not self._root
        if is_described or type(obj) is types.CodeType or (has_random_state(obj) and not is_jax_key(obj)):
            self.outside.append(obj)
            if issubclass(type(obj), type):  # it may inherit a generator from a library's class
                self.generators += random_state_of(obj)
            return outside, (len(self.outside) - 1,)
        self.holds_shared |= handles.is_shared(obj)
        return super().reducer_override(obj)

    def reduce_array(self, array: Any) -> Reduced:
        self._bytes += array.nbytes
        return super().reduce_array(array)

    def sentinel_name(self, obj: Any) -> sentinels.Name | None:
        name = super().sentinel_name(obj)
        if name is not None and obj is self._root and name[0] in self._own:
            return None
        return name

    def goes_by_name(self, function: Any) -> bool:
        if function is self._root and function.__module__ in self._own:
            return False  # its name leads to the place that is being described
        return super().goes_by_name(function)

    def home_for(self, function: types.FunctionType) -> types.ModuleType | None:
        module = modules.module_of(function)
        if module is not None and module.__name__ in self._own:
            return module
        return super().home_for(function)


class _Spot(NamedTuple):
    """Where a value stands."""

    path: str
    depth: int = 0
    is_rebound: bool = False  # its global is known to be another object than the import made
    variables: tuple[tuple[str, str], ...] = ()  # the globals and attributes on the way, each with its module


class _Describer(abc.ABC):
    """Turns values into nodes. An object that several places hold is described in the first, and is `Same` after."""

    def __init__(self, own: Own, known: sentinels.Sentinels) -> None:
        self._own, self._sentinels = own, known
        self.described: dict[int, str] = {}  # by id, the module that has the object's node
        self._alive: list[object] = []  # so that no id is used twice
        self._module = ""  # the one that is being described

    @abc.abstractmethod
    def _data(self, value: Any, spot: _Spot) -> Node:
        """Describe a value that is neither code nor found by a name."""

    def _global(self, name: str, value: object) -> Node:
        if type(value) in ATOMS:
            return value
        is_rebound = origins.was_rebound(self._module, name, value)
        return self._node(value, _Spot(f"{self._module}.{name}", 0, is_rebound, ((self._module, name),)))

    def _node(self, value: Any, spot: _Spot) -> Node:
        kind = type(value)
        if kind in ATOMS:
            return value
        if id(value) in self.described:
            return Same(self.described[id(value)], id(value))
        if (named := self._named(value, spot)) is not None:
            return named
        if kind in (staticmethod, classmethod, property) or (kind is tuple and len(value) <= _LONGEST_TUPLE):
            return Wrapper(kind, [self._node(part, spot) for part in members.parts_of_wrapper(value)])
        if kind is types.FunctionType and (home := modules.module_of(value)) and home.__name__ in self._own:
            return Function(
                self._enter(value), home.__name__, marshal.dumps(value.__code__), self._members(value, spot)
            )
        if issubclass(kind, type) and self._is_imported_class(value, spot):
            reason = "importing the module doesn't make this class"
            return Holder(self._enter(value), kind_of(value), self._members(value, spot), reason)
        return self._data(value, spot)

    def _enter(self, value: Any) -> int:
        """Note that the value has a node. Gives that node's number, which is the value's id."""
        self._alive.append(value)
        self.described[id(value)] = self._module
        return id(value)

    def _named(self, value: Any, spot: _Spot) -> Named | None:
        kind = type(value)
        if kind is types.ModuleType:
            module, name = value.__name__, ""
        elif issubclass(kind, _CODE) and not has_borrowed_name(value):
            module, name = value.__module__, value.__qualname__
        elif (kind is dict or kind is list) and (name := _name_in_sys(value)):
            module = "sys"
        elif (sentinel := self._sentinels.name_of(value)) is not None:
            module, name = sentinel
        else:
            return None
        if type(module) is not str or (name and spot.path == f"{module}.{name}"):
            return None
        if module not in self._own and modules.is_users_module(module):
            return None  # it travels by value
        if modules.look_up(module, name) is not value:
            return None
        return Named(module, name)

    def _is_imported_class(self, cls: type, spot: _Spot) -> bool:
        if cls.__module__ not in self._own:
            return False
        return modules.look_up(cls.__module__, cls.__qualname__) is cls or not spot.is_rebound

    def _members(self, holder: Any, spot: _Spot) -> dict[Any, Node]:
        nodes = members.members(holder)
        if not nodes:
            return nodes
        home = (holder if issubclass(type(holder), type) else type(holder)).__module__
        for key, value in nodes.items():
            if type(value) not in ATOMS:
                variables = (*spot.variables, (home, key)) if home in self._own else spot.variables
                path = members.label(holder, spot.path, key)
                nodes[key] = self._node(value, _Spot(path, spot.depth + 1, spot.is_rebound, variables))
        return nodes


@dataclass
class _Needs:
    """What a snapshot must hold for the node of one global to be restored."""

    classes: dict[int, type] = field(default_factory=dict)  # that travel by value
    homes: set[str] = field(default_factory=set)
    generators: list[tuple[object, str, int]] = field(default_factory=list)  # each with its name and its number


class _Remembered(NamedTuple):
    """The node of a global in a distant module, with all that describing it relied on and did."""

    fingerprint: unchanged.Fingerprint
    node: Node
    earlier: dict[int, str]  # the objects under it that other globals had described
    entered: list[object]  # those that it described
    needs: _Needs


class _HoldsData(Exception):
    """What looked like code holds something that can change without a sign."""


class _Code(_Describer):
    """The `code` part of every module's description. It is kept for as long as none of that code changes."""

    def __init__(self, own: Own, known: sentinels.Sentinels) -> None:
        super().__init__(own, known)
        self.pickles: dict[str, bytes] = {}
        self.stamps: dict[str, CodeStamp] = {}
        # These are about the data in distant modules, whose nodes refer to those of the code.
        self.remembered: dict[tuple[type, str, str], tuple[int, _Remembered | None]] = {}  # with the value's id
        self.without_generators: dict[str, list[int]] = {}  # by module, the ids of its globals when it had none
        self._imports: dict[Named, object] = {}  # what each name led to
        for self._module, module in own.items():
            self._alive = []
            nodes = self._code_in(module)
            self.pickles[self._module] = pickle.dumps(nodes, pickle.HIGHEST_PROTOCOL)
            self.stamps[self._module] = CodeStamp(module, nodes, self._alive)

    def is_current(self, own: Own) -> bool:
        """Whether describing these modules' code now would give the same."""
        if own != self._own or not all(stamp.is_current() for stamp in self.stamps.values()):
            return False
        return all(modules.look_up(*name) is value for name, value in self._imports.items())

    def _code_in(self, module: types.ModuleType) -> dict[str, Node]:
        nodes = {}
        for name, value in members.globals_of(module).items():
            # Code under no name of its own belongs to the module nearest to the pipeline, which varies.
            if not (type(value) is types.ModuleType or modules.has_own_name(value)):
                continue
            count = len(self._alive)
            try:
                nodes[name] = self._global(name, value)
            except _HoldsData:
                while len(self._alive) > count:
                    del self.described[id(self._alive.pop())]
        return nodes

    def _named(self, value: Any, spot: _Spot) -> Named | None:
        named = super()._named(value, spot)
        if named is not None:
            # A worker may yet replace these: a sentinel that was changed, or code that comes later in this module.
            if named.module == self._module or not issubclass(type(value), (types.ModuleType, *_CODE)):
                raise _HoldsData
            self._imports[named] = value
        return named

    def _data(self, value: Any, spot: _Spot) -> Node:
        raise _HoldsData


_last_code: list[_Code] = []
atexit.register(_last_code.clear)  # or the modules would outlive the objects that need them for `__del__`


class Describer(_Describer):
    """Describes the modules of one snapshot.

    Args:
        context: What the pickles of this snapshot share.
        own: The modules.
        number_of: `number_of(generator, name, is_distant)` enters a generator among those that tasks reseed.
    """

    def __init__(self, context: SnapshotContext, own: Own, number_of: Callable[[Any, str, bool], int]) -> None:
        super().__init__(own, context.sentinels)
        self._context, self._enter_generator = context, number_of
        self._generators_met = 0
        self._is_distant = False
        self._needs = _Needs()  # those of the global that is being described
        if not _last_code or not _last_code[0].is_current(own):
            _last_code[:] = [_Code(own, sentinels.Sentinels(own))]
        self._code = _last_code[0]
        self.described.update(self._code.described)

    def describe(self, name: str, is_distant: bool) -> Description:
        """Describe one module. It is distant if nothing in the pipeline's code leads to it."""
        data = pickle.dumps(self.data_in(name, is_distant), pickle.HIGHEST_PROTOCOL)
        return Description(self._code.pickles[name], data)

    def data_in(self, name: str, is_distant: bool) -> dict[str, Node]:
        """The nodes of the globals that the module's `code` part leaves out."""
        self._module, self._is_distant = name, is_distant
        found = members.globals_of(self._own[name], but=self._code.stamps[name].names)
        # Sentinels first, since a value that was defined before one may have come to hold it.
        in_order = sorted(found, key=lambda key: self._sentinels.name_of(found[key]) is None)
        describe = self._distant_global if is_distant else self._global
        return {key: describe(key, found[key]) for key in in_order}

    def _distant_global(self, name: str, value: object) -> Node:
        """As `_global`, but it uses the node of an earlier pass if that still holds."""
        if type(value) in ATOMS or id(value) in self.described:
            return self._global(name, value)
        key = type(self), self._module, name
        last_id, last = self._code.remembered.get(key, (0, None))
        if last_id == id(value):
            if last is None:  # it can't have a fingerprint
                return self._global(name, value)
            if self._use_again(last):
                return last.node
        count, self._needs = len(self._alive), _Needs()
        node = self._global(name, value)
        self._code.remembered[key] = id(value), self._remember(value, node, self._alive[count:])
        self._needs = _Needs()
        return node

    def _remember(self, value: object, node: Node, entered: list[object]) -> _Remembered | None:
        if type(node) in (Literal, Named):  # which take no longer to make than to check
            return None
        entered_ids = set(map(id, entered))
        fingerprint = unchanged.fingerprint(value, self._own, entered_ids)
        if fingerprint is None:
            return None
        earlier = self._described_among(fingerprint.ids - entered_ids)
        return _Remembered(fingerprint, node, earlier, entered, self._needs)

    def _use_again(self, last: _Remembered) -> bool:
        """Do what describing the value would do, unless its node would now be another."""
        if not last.fingerprint.is_current() or last.earlier != self._described_among(last.fingerprint.ids):
            return False
        if any(self._number_of(generator, name, True) != number for generator, name, number in last.needs.generators):
            return False
        for obj in last.entered:
            self._enter(obj)
        self._context.classes.update(last.needs.classes)
        self._context.homes |= last.needs.homes
        return True

    def _number_of(self, generator: object, name: str, is_distant: bool) -> int:
        self._generators_met += 1
        return self._enter_generator(generator, name, is_distant)

    def _described_among(self, ids: set[int]) -> dict[int, str]:
        return {each: self.described[each] for each in self.described.keys() & ids}

    def pickled(self, value: Any, path: str) -> Pickled:
        """For a value that stands in no module of the user's. It may raise anything."""
        self._is_distant = True
        return self._pickle(value, path, -1, (), False)

    def _data(self, value: Any, spot: _Spot) -> Node:
        if (literal := pickle_literal(value)) is not None:
            return Literal(self._enter(value), literal)
        if type(value) in (contextvars.ContextVar, threading.local) or _is_enum_member_at_home(value, spot):
            reason = "importing the module doesn't make this object"  # whose pickle would lack what it holds
            return Holder(self._enter(value), kind_of(value), self._members(value, spot), reason)
        try:
            is_limited = self._is_distant and not is_plain(value)
            node = self._pickle(value, spot.path, 0, self.described, is_limited)
        except _Refused as refusal:
            return Opaque(self._enter(value), None, str(refusal), False)
        except Exception as error:
            reason = f"it is a {type(value).__qualname__} ({error})"
        else:
            left_out = settings_left_out(value) if type(value).__module__ in self._own else None
            return node._replace(number=self._enter(value), left_out=left_out)
        is_lazy = any(self._is_lazy(*variable) for variable in spot.variables)
        if spot.depth < _DEEPEST and self._can_take_apart(value):
            return Holder(self._enter(value), kind_of(value), self._members(value, spot), reason, is_lazy)
        return Opaque(self._enter(value), None if spot.is_rebound else looks_of(value), reason, is_lazy)

    def _is_lazy(self, module: str, name: str) -> bool:
        source = origins.source_of(self._own[module])
        return source is not None and is_filled_on_first_use(source.text, name)

    def _can_take_apart(self, value: Any) -> bool:
        kind = type(value)
        if kind is list or kind in members.MAPPINGS:
            return len(value) <= _MOST_MEMBERS and (kind is list or all(type(key) in ATOMS for key in value))
        return all(base in _RECORDS or base.__module__ in ("abc", "typing", *self._own) for base in kind.__mro__)

    def _pickle(self, value: Any, path: str, number: int, described: Container[int], is_limited: bool) -> Pickled:
        context = self._context
        first = len(context.arrays)
        pickler = ValuePickler(context, self._own, described, is_limited)
        try:
            data = pickler.pickle(value)
            references: list[Same | bytes | int] = []
            for obj in pickler.outside:
                if id(obj) in described:
                    references.append(Same(self.described[id(obj)], id(obj)))
                elif type(obj) is types.CodeType:
                    references.append(marshal.dumps(obj))
                else:
                    # Only generators are counted, so that its name doesn't depend on what else has a node.
                    name = f"{path} {sum(type(each) is int for each in references)}"
                    references.append(place := self._number_of(obj, name, self._is_distant))
                    self._needs.generators.append((obj, name, place))
        except Exception as error:
            del context.arrays[first:]
            if pickler.holds_shared and not self._can_take_apart(value):  # the worker's import makes a private one
                raise _Refused(str(error)) from error
            raise
        context.classes.update(pickler.classes)
        context.homes |= pickler.homes
        self._needs.classes.update(pickler.classes)
        self._needs.homes |= pickler.homes
        if not self._is_distant:
            for index, state in enumerate(pickler.generators):  # those that libraries' classes hold, and JAX's keys
                self._number_of(state, f"{path} state {index}", False)
        arrays = range(first, len(context.arrays))
        has_generator = any(type(reference) is int for reference in references)
        # Workers can share one copy of a large array, where each import makes its own.
        always_travels = pickler.holds_shared or has_generator or (bool(arrays) and is_plain(value))
        return Pickled(number, kind_of(value), data, arrays, references, pickler.homes, always_travels)


class GeneratorFinder(Describer):
    """Takes the same walk only for the generators that it meets, so it passes over what can't hold one."""

    def search(self, name: str, is_distant: bool, exact: bool) -> None:
        """Enter one module's generators. `capture.survey` says what `exact` means."""
        ids = list(map(id, vars(self._own[name]).copy().values()))
        if is_distant and not exact and self._code.without_generators.get(name) == ids:
            return
        count = self._generators_met
        self.data_in(name, is_distant)
        if is_distant and self._generators_met == count:
            self._code.without_generators[name] = ids

    def _data(self, value: Any, spot: _Spot) -> Node:
        if type(value) in (logging.Logger, re.Pattern) or is_plain(value):
            return Literal(self._enter(value), b"")
        return super()._data(value, spot)


def _is_enum_member_at_home(value: Any, spot: _Spot) -> bool:
    return issubclass(type(value), enum.Enum) and spot.path == f"{kind_of(value)}.{value.name}"


def _name_in_sys(value: Any) -> str:
    """A worker has its own of these, which a copy must not hide."""
    return next((name for name in ("modules", "path", "argv") if getattr(sys, name) is value), "")
