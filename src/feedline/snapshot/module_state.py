"""Describes the user's own modules as they are now, so that a worker can bring its fresh import of them up to date.

Nobody here knows what has changed since the import, and so everything is described, in the nodes of `descriptions.py`.
The worker compares each node with what it has (`module_restorer.py`), and replaces what differs.

That is done for every pass, so a description has two parts:

- The *code*: imports, and functions and classes with no data in them. That is most of a module, and it seldom changes.
  It is described for all modules at once, and used again for as long as every module's stamp holds.
- The *data*: all other globals. They are described anew in each pass, except that in a distant module the last node is
  used again if the value's fingerprint holds (`unchanged.py`).

A value that can't be pickled is taken apart if it is a container or an object of the user's, so that the settings
beside a connection still travel.
"""

import abc
import argparse
import atexit
import contextvars
import enum
import logging
import marshal
import pickle
import re
import sys
import threading
import types
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from feedline.introspection import modules, origins
from feedline.introspection.changes import CodeStamp
from feedline.introspection.objects import ATOMS
from feedline.snapshot import members, sentinels, unchanged
from feedline.snapshot.descriptions import (
    Atom,
    Description,
    Function,
    Holder,
    Literal,
    Named,
    Node,
    Opaque,
    Pickled,
    Refused,
    Same,
    ValuePickler,
    Wrapper,
    kind_of,
    looks_of,
)
from feedline.snapshot.first_use import is_filled_on_first_use
from feedline.snapshot.left_out import settings_left_out
from feedline.snapshot.pickler import SnapshotContext, has_borrowed_name
from feedline.snapshot.plain import is_plain, pickle_literal

Own = dict[str, types.ModuleType]  # the user's modules that a worker can import

_LONGEST_TUPLE, _MOST_MEMBERS, _DEEPEST = 16, 1000, 8  # of what is described part by part
_RECORDS = (object, argparse.Namespace, types.SimpleNamespace)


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
    def _data(self, value: object, spot: _Spot) -> Node:
        """Describe a value that is neither code nor found by a name."""

    def _global(self, name: str, value: object) -> Node:
        """The node of one global of the current module."""
        if type(value) in ATOMS:
            return cast(Atom, value)
        is_rebound = origins.was_rebound(self._module, name, value)
        return self._node(value, _Spot(f"{self._module}.{name}", 0, is_rebound, ((self._module, name),)))

    def _node(self, value: Any, spot: _Spot) -> Node:
        """Choose the kind of node. Those that keep the worker's own object are tried first."""
        kind = type(value)
        if kind in ATOMS:
            return cast(Atom, value)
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

    def _enter(self, value: object) -> int:
        """Note that the value has a node. Gives that node's number, which is the value's id."""
        self._alive.append(value)
        self.described[id(value)] = self._module
        return id(value)

    def _named(self, value: Any, spot: _Spot) -> Named | None:
        """The name under which an import gives this very object, unless that is the place being described."""
        kind = type(value)
        if kind is types.ModuleType:
            module, name = value.__name__, ""
        elif issubclass(kind, modules.CODE) and not has_borrowed_name(value):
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
        """Whether a worker's import makes this class, so that its own is to be updated in place."""
        if cls.__module__ not in self._own:
            return False
        return modules.look_up(cls.__module__, cls.__qualname__) is cls or not spot.is_rebound

    def _members(self, holder: object, spot: _Spot) -> dict[Any, Node]:
        """The nodes of the holder's parts."""
        nodes = members.members(holder)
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
        """The nodes of those globals that are code through and through."""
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

    def _named(self, value: object, spot: _Spot) -> Named | None:
        named = super()._named(value, spot)
        if named is not None:
            # A worker may yet replace these: a sentinel that was changed, or code that comes later in this module.
            if named.module == self._module or not issubclass(type(value), (types.ModuleType, *modules.CODE)):
                raise _HoldsData
            self._imports[named] = value
        return named

    def _data(self, value: object, spot: _Spot) -> Node:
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

    def pickled(self, value: object, path: str) -> Pickled:
        """For a value that stands in no module of the user's. It may raise anything."""
        self._is_distant = True
        return self._pickle(value, path, -1, (), False)

    def _data(self, value: object, spot: _Spot) -> Node:
        """Pickle the value if that can be done. Otherwise take it apart, or say what it looks like."""
        if (literal := pickle_literal(value)) is not None:
            return Literal(self._enter(value), literal)
        if type(value) in (contextvars.ContextVar, threading.local) or _is_enum_member_at_home(value, spot):
            reason = "importing the module doesn't make this object"  # whose pickle would lack what it holds
            return Holder(self._enter(value), kind_of(value), self._members(value, spot), reason)
        try:
            is_limited = self._is_distant and not is_plain(value)
            node = self._pickle(value, spot.path, 0, self.described, is_limited)
        except Refused as refusal:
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
        """Whether the module fills this variable on first use, so that a worker will make its own."""
        source = origins.source_of(self._own[module])
        return source is not None and is_filled_on_first_use(source.text, name)

    def _can_take_apart(self, value: Any) -> bool:
        """Whether its items or attributes are all there is to it, which is not known of a library's object."""
        kind = type(value)
        if kind is list or kind in members.MAPPINGS:
            return len(value) <= _MOST_MEMBERS and (kind is list or all(type(key) in ATOMS for key in value))
        return all(base in _RECORDS or base.__module__ in ("abc", "typing", *self._own) for base in kind.__mro__)

    def _pickle(self, value: object, path: str, number: int, described: Container[int], is_limited: bool) -> Pickled:
        """Pickle one value, and add to the snapshot what that needs. If it raises, none of its arrays is added."""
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
                raise Refused(str(error)) from error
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

    def _data(self, value: object, spot: _Spot) -> Node:
        if type(value) in (logging.Logger, re.Pattern) or is_plain(value):
            return Literal(self._enter(value), b"")
        return super()._data(value, spot)


def _is_enum_member_at_home(value: Any, spot: _Spot) -> bool:
    return issubclass(type(value), enum.Enum) and spot.path == f"{kind_of(value)}.{value.name}"


def _name_in_sys(value: object) -> str:
    """A worker has its own of these, which a copy must not hide."""
    return next((name for name in ("modules", "path", "argv") if getattr(sys, name) is value), "")
