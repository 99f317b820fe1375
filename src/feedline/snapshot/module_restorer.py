"""In a worker: brings the user's own modules to the state that `module_state.py` described.

What equals its description stays as it was imported, and so keeps its identity. Classes and functions are updated in
place, since others refer to them. Any other value is replaced, or, if it couldn't travel, gives way to a `Missing`. The
same comparison undoes what the last pass's tasks changed.

Two things make this harder than it sounds:

- A node may need a module that is still being imported, or a generator, which arrives with the pipeline. It then raises
  `NotYet` and is passed over, and `is_incomplete` tells the caller to restore again later.
- A task may import a module in mid-pass, and that import may change other modules, as by registering a class. Those
  changes must be put right, but not the ones that tasks have made. So a *trial* run before the import notes what
  differs already, and those places are spared.

A place is known by its *path*, such as `config.SIZES['train']`.
"""

import importlib
import io
import marshal
import pickle
import sys
import types
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import xxhash

from feedline.introspection import modules
from feedline.introspection.changes import CodeStamp
from feedline.introspection.objects import ATOMS
from feedline.pickling.cached_functions import CACHED_FUNCTION, results_in
from feedline.pickling.functions import make_function
from feedline.snapshot import descriptions, members, sentinels
from feedline.snapshot.descriptions import (
    Atom,
    Description,
    Function,
    Holder,
    Literal,
    Looks,
    Named,
    Node,
    Opaque,
    Pickled,
    Same,
    ValuePickler,
    Wrapper,
    kind_of,
    looks_of,
)
from feedline.snapshot.missing import Missing
from feedline.snapshot.pickler import SnapshotContext
from feedline.snapshot.plain import is_plain, pickle_literal

_ABSENT = object()  # as a value: there is no such member
_DIFFERS = object()  # what a trial run gives in place of a new value

# By path, for the life of the worker. What an import made is kept when it is replaced: its `__del__` must not run,
# and the program may go back to it.
_imported: dict[str, Any] = {}
_looks: dict[str, Looks] = {}  # of what can't be pickled, before the worker used it
_last_descriptions: dict[str, Description] = {}
_restored_code: dict[str, "_RestoredCode"] = {}  # by module
_known: set[str] = set()  # the modules that an earlier snapshot has restored
_in_shared_arrays: set[str] = set()  # those that view shared arrays, which the next snapshot may write over


class NotYet(Exception):
    """It needs a module that is still being imported, or the generators, which arrive with the pipeline."""


def forget() -> None:
    """The user's modules are about to be imported anew."""
    for table in (_imported, _looks, _known, _restored_code, _in_shared_arrays):
        table.clear()


class _RestoredCode(NamedTuple):
    """What came of restoring the `code` part of a module. While all of this holds, there is no need to do it again."""

    module: types.ModuleType
    description: bytes
    stamp: CodeStamp
    values: dict[int, Any]  # by the number of their node
    references: dict[Same | Named, Any]  # to other modules, with what each gave


class _Unpickler(pickle.Unpickler):
    def __init__(
        self, data: bytes, arrays: Sequence[memoryview], outside: list[Any], need: Callable[[str], None]
    ) -> None:
        super().__init__(io.BytesIO(data), buffers=arrays)
        self._outside, self._need = outside, need

    def find_class(self, module: str, name: str) -> Any:
        self._need(module)
        found = super().find_class(module, name)
        return self._outside.__getitem__ if found is descriptions.outside else found


class Restorer:
    """Restores the modules of one snapshot.

    Args:
        described: The user's modules by name, nearest to the pipeline first.
        arrays: The bytes of the arrays that were lifted out of the snapshot's pickles.
    """

    def __init__(self, described: dict[str, Description], arrays: Sequence[memoryview]) -> None:
        self.generators: list[Any] | None = None
        self.imported: set[str] = set()  # modules that have run, though Python may not have marked them so yet
        self.begun: set[str] = set()  # those of the user's whose import has begun, and is not known to have ended
        self._descriptions, self._arrays = described, arrays
        self._values: dict[int, Any] = {}  # by the number of their node
        self._claimed: dict[int, tuple[int, Any]] = {}  # by id: an object here can stand for only one object there
        self._restored: set[str] = set()
        self._active: list[str] = []  # the modules that are being restored, each for the sake of the one before
        self._met: dict[str, list[tuple[Node, Any]]] = {}  # for each of those, its nodes so far and what they gave
        self._is_trial = False
        self._spared: set[str] = set()  # the paths that the user's code has changed here during this pass
        self._fresh = described.keys() - _known  # their values are still those of the import
        self._sentinels: sentinels.Sentinels | None = None
        self.is_incomplete = False  # something had to wait
        self.has_replaced = False
        self._program_has_changed = not _last_descriptions.items() <= described.items()
        _last_descriptions.clear()
        _last_descriptions.update(described)

    @property
    def is_busy(self) -> bool:
        """Whether a module of the user's is being imported or restored."""
        return bool(self._active) or any(map(self.is_unfinished, self.begun))

    def is_unfinished(self, name: str) -> bool:
        """Whether the module's own code is still running."""
        return name not in self.imported and modules.is_being_imported(name)

    def restore_loaded(self) -> None:
        """Restore every module that this worker has imported, also those that were restored before."""
        self._restored.clear()
        self.is_incomplete = False
        for name in self._descriptions:
            if name in sys.modules:
                self.restore(name)

    def spare_changes(self) -> None:
        """Note what differs now, and leave that alone from here on."""
        self._fresh -= _known
        self._is_trial = True
        try:
            self.restore_loaded()
        finally:
            self._is_trial = False

    def restore(self, name: str) -> None:
        """Bring a loaded module up to date, as far as that can be done yet."""
        if name in self._restored:
            return
        self._restored.add(name)
        _known.add(name)
        self._active.append(name)
        self._sentinels, self._met[name] = None, []
        module, description = sys.modules[name], self._descriptions[name]
        try:
            code_names = self._restore_code(name, module, description.code)
            self._fill(module, pickle.loads(description.data), name, members.globals_of(module, but=code_names))
        finally:
            del self._met[self._active.pop()]

    def _restore_code(self, name: str, module: types.ModuleType, description: bytes) -> Container[str]:
        """Gives the names of the globals that this part covers."""
        last = _restored_code.get(name)
        if last and last.module is module and last.description == description and self._still_holds(last):
            for number, value in last.values.items():
                self._enter(number, value)
            return last.stamp.names
        nodes: dict[str, Node] = pickle.loads(description)
        was_incomplete, self.is_incomplete = self.is_incomplete, False
        self._fill(module, nodes, name, {key: value for key, value in vars(module).copy().items() if key in nodes})
        if not (self.is_incomplete or self._is_trial or self._spared):
            met = self._met[name]
            values = {node.number: value for node, value in met if isinstance(node, Function | Holder)}
            references = {node: value for node, value in met if isinstance(node, Same | Named) and node.module != name}
            stamp = CodeStamp(module, nodes, values.values())
            _restored_code[name] = _RestoredCode(module, description, stamp, values, references)
        self.is_incomplete |= was_incomplete
        return nodes

    def _still_holds(self, last: _RestoredCode) -> bool:
        """Whether tasks have left that code alone, and what it took from other modules is still theirs."""
        try:
            refers_alike = all(self._resolve(node, _ABSENT, "") is value for node, value in last.references.items())
        except NotYet:
            return False
        return refers_alike and last.stamp.is_current()

    def load(self, node: Pickled) -> Any:
        """Unpickle a node, restoring the user's modules before anything is taken from them. It may raise `NotYet`."""
        for home in node.homes:
            self._need(home)
        arrays = self._arrays[node.arrays.start : node.arrays.stop]
        return _Unpickler(node.data, arrays, self._outside(node), self._need).load()

    def _need(self, name: str) -> None:
        """Import and restore it, if it is one of the user's."""
        if name not in self._descriptions:
            return
        if self.is_unfinished(name):
            raise NotYet
        if name not in sys.modules:
            if self._is_trial or any(map(self.is_unfinished, self.begun)):
                raise NotYet  # it might import the unfinished one
            importlib.import_module(name)
        self.restore(name)

    def _fill(self, holder: object, nodes: dict[Any, Node], path: str, current: dict[Any, Any]) -> None:
        """Give the holder the members that `nodes` describe, in place of its `current` ones."""
        for key, node in nodes.items():
            old = current.get(key, _ABSENT)
            if type(node) in ATOMS and _is_same_atom(node, old):
                continue
            label = members.label(holder, path, key)
            if self._active[-1] in self._fresh:
                _imported.setdefault(label, old)
            try:
                if label not in self._spared:
                    self._set(holder, key, old, self._value(node, old, label), label)
            except NotYet:
                self.is_incomplete = True
        for key in reversed([key for key in current if key not in nodes]):
            label = members.label(holder, path, key)
            if label not in self._spared:
                self._set(holder, key, current[key], _ABSENT, label)

    def _set(self, holder: object, key: object, old: object, new: object, path: str) -> None:
        """Make one change, or in a trial only note that it would be made."""
        if new is old:
            return
        if self._is_trial:
            self._spared.add(path)
            return
        self.has_replaced = True
        if _imported.get(path) is old and is_plain(old):  # it may be large, and nothing is lost with it
            _imported[path] = _ABSENT
        if new is _ABSENT:
            members.remove(holder, key)
        else:
            members.put(holder, key, new)

    def _value(self, node: Node, old: object, path: str) -> Any:
        """What is to stand where `old` does."""
        value = self._resolve(node, old, path)
        self._met[self._active[-1]].append((node, value))
        return value

    def _resolve(self, node: Node, old: object, path: str) -> Any:
        """Do as the kind of node says. An object that already stands for another node can't stand for this one too."""
        if isinstance(node, Atom):
            return old if _is_same_atom(node, old) else node
        if isinstance(node, Same):
            return self._same(node)
        if isinstance(node, Named):
            return self._named(node, path)
        if isinstance(node, Wrapper):
            return self._wrapper(node, old, path)
        if self._claimed.get(id(old), (node.number,))[0] != node.number:
            old = _ABSENT
        if isinstance(node, Literal):
            is_equal = old is not _ABSENT and pickle_literal(old) == node.data
            return self._enter(node.number, old if is_equal else pickle.loads(node.data))
        if isinstance(node, Function):
            return self._function(node, old, path)
        if isinstance(node, Holder):
            return self._holder(node, old, path)
        if isinstance(node, Opaque):
            return self._enter(node.number, self._opaque(node, old, path))
        value = self._pickled(node, old, path)
        if node.left_out and not self._is_trial and kind_of(value) == node.kind:
            for name, setting in node.left_out.items():
                members.put(value, name, setting)
        return self._enter(node.number, value)

    def _enter(self, number: int, value: object) -> Any:
        """Note what a node has come to, for each `Same` that refers to it."""
        if not self._is_trial:
            self._values[number] = value
            if value is not None and value is not _ABSENT:
                self._claimed[id(value)] = number, value
        return value

    def _same(self, node: Same) -> Any:
        self._need(node.module)
        if node.number not in self._values:
            raise NotYet
        return self._values[node.number]

    def _named(self, node: Named, path: str) -> Any:
        self._need(node.module)
        try:
            if node.module not in sys.modules:
                importlib.import_module(node.module)
        except Exception as error:
            return Missing(path, f"importing {node.module} raised {error!r}")
        found = modules.look_up(node.module, node.name)
        if found is None:
            return Missing(path, f"importing {node.module} doesn't give {node.name}")
        return found

    def _wrapper(self, node: Wrapper, old: object, path: str) -> Any:
        """These can't be changed, so one is made anew unless each of its parts stays."""
        olds = members.parts_of_wrapper(old) if type(old) is node.kind else ()
        fits = type(old) is node.kind and len(olds) == len(node.parts)
        if not fits:
            olds = (_ABSENT,) * len(node.parts)
        news = [self._value(part, olds[index], f"{path}[{index}]") for index, part in enumerate(node.parts)]
        if fits and all(new is each for new, each in zip(news, olds)):
            return old
        if node.kind is tuple:
            return tuple(news)
        return next((new for new in news if type(new) is Missing), None) or node.kind(*news)

    def _function(self, node: Function, old: Any, path: str) -> Any:
        """Keep the worker's function if it has the same code and globals, and then bring its members up to date."""
        code = marshal.loads(node.code)
        namespace = getattr(sys.modules.get(node.home), "__dict__", None)
        function = old
        is_at_home = type(old) is types.FunctionType and old.__globals__ is namespace
        if not is_at_home or old.__code__ != code:
            if self._is_trial:
                return _DIFFERS
            self._need(node.home)
            function = make_function(code, sys.modules[node.home], tuple(types.CellType() for _ in code.co_freevars))
        self._enter(node.number, function)
        self._fill(function, node.members, path, members.members(function))
        return function

    def _holder(self, node: Holder, old: object, path: str) -> Any:
        """Update the object that is there, or else the one that the import made."""
        for candidate in (old, _imported.get(path, _ABSENT)):
            if kind_of(candidate) == node.kind:
                self._enter(node.number, candidate)
                self._fill(candidate, node.members, path, members.members(candidate))
                return candidate
        return self._enter(node.number, old if node.is_lazy else Missing(path, node.reason))

    def _opaque(self, node: Opaque, old: object, path: str) -> Any:
        """What the import made, if the user's object looks as that did before any task used it."""
        if node.is_lazy and type(old) is not Missing:
            return old
        imported = _imported.get(path, old)
        if path not in _looks:
            _looks[path] = looks_of(imported)
        if node.looks is not None and node.looks.matches(_looks[path]):
            return imported
        return Missing(path, node.reason)

    def _pickled(self, node: Pickled, old: object, path: str) -> Any:
        """Keep the worker's value if it is equal and nothing speaks against that, and otherwise unpickle the user's."""
        if self._is_trial:
            return old if self._is_equal(node, old) else _DIFFERS
        if not node.always_travels and path not in _in_shared_arrays and self._is_equal(node, old):
            if not (self._program_has_changed and type(old) is CACHED_FUNCTION):
                return old
            # What it remembers may follow from the state of an earlier pass. A copy has only the user's settings.
            if not results_in(old, also_large=False):
                old.cache_clear()
                return old
        try:
            value = self.load(node)
        except NotYet:
            raise
        except Exception as error:
            return Missing(path, f"unpickling it raised {error!r}")
        if node.arrays:
            _in_shared_arrays.add(path)
        return value

    def _outside(self, node: Pickled) -> list[Any]:
        """The objects that were kept out of the node's pickle."""
        found = []
        for reference in node.outside:
            if isinstance(reference, Same):
                found.append(self._same(reference))
            elif isinstance(reference, bytes):
                found.append(marshal.loads(reference))
            elif self.generators is None:
                raise NotYet
            else:
                found.append(self.generators[reference])
        return found

    def _is_equal(self, node: Pickled, old: object) -> bool:
        """Whether it pickles as the user's value did. Where it doesn't by chance, a copy takes its place."""
        if old is _ABSENT or kind_of(old) != node.kind:
            return False
        expected = self._outside(node)
        described = {id(obj) for obj, reference in zip(expected, node.outside) if isinstance(reference, Same)}
        if self._sentinels is None:
            self._sentinels = sentinels.Sentinels(self._descriptions)
        pickler = ValuePickler(SnapshotContext(self._sentinels, {}), self._descriptions, described)
        pickler.issues_tokens = False
        pickler.sends_large_results = False  # so a cache in which this worker has loaded a model stays
        try:
            if pickler.pickle(old) != node.data:
                return False
        except Exception:
            return False
        for mine, theirs in zip(pickler.outside, expected):
            if mine is not theirs and not (type(mine) is types.CodeType and mine == theirs):
                return False
        digest = xxhash.xxh3_128_digest
        pairs = zip(pickler.context.arrays, node.arrays)
        return all(digest(array.data) == digest(self._arrays[index]) for array, index in pairs)


def _is_same_atom(atom: object, old: object) -> bool:
    if type(atom) is not type(old):
        return False
    if type(atom) in (float, complex):  # for NaN and the sign of zero
        return repr(atom) == repr(old)
    return bool(atom == old)
