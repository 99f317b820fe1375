"""The user's objects, as they are at one moment, in a form that another process can rebuild."""

import contextlib
import importlib
import io
import linecache
import pickle
import sys
import threading
import types
from collections import deque
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from feedline.errors import ShippingError
from feedline.transport import codec, destructors, handles, modules, settings, shelf
from feedline.transport.generator_kinds import global_generators, is_generator
from feedline.transport.graph import find_path
from feedline.transport.pickling import Pickler, Reduced, received_classes
from feedline.transport.plain import Discard
from feedline.transport.sealed import Sealed
from feedline.transport.settings import Path
from feedline.transport.views import Views

NamedGenerators = list[tuple[str, Any]]

_MOST_QUICKENED = 1000  # objects; beyond these they are the data, not what does the work

_imported_versions: dict[str, int] = {}  # in a worker
_by_value_lock = threading.RLock()


@dataclass
class Shipment:
    """What travels. Each pickle comes with the numbers of the lifted arrays that it needs."""

    main: tuple[bytes, range]
    settings: dict[str, tuple[bytes, range]]
    generator_places: dict[str, list[tuple[Path, int]]]
    versions: dict[str, int]  # of the user's modules
    cells: dict[str, Any]  # linecache's entries for code that is in no file, as in a notebook


@dataclass
class Packing:
    """A shipment, and what stays with its sender."""

    shipment: Shipment
    arrays: list[NDArray[np.uint8]]
    classes: dict[int, type]  # sent by value, and kept alive here for the results that will name them
    imports: list[str]  # the installed modules that it needs
    sealed: list[Sealed]
    homes: set[str]  # of the classes and functions that it names


class _Shipper(Pickler):
    issues_tokens = True

    def __init__(self, file: Any, known: Container[int], arrays: list[NDArray[np.uint8]]) -> None:
        super().__init__(file, known, codec.stays_in_band)
        self.arrays = arrays
        self.generators: list[Any] = []
        self.sealed: list[Sealed] = []
        self.files: set[str] = set()
        self.quickened = 0
        self.views = Views()
        self.homes: set[str] = set()
        self.trail: deque[Any] = deque(maxlen=200)

    def reducer_override(self, obj: Any) -> Reduced:
        kind = type(obj)
        if kind is np.ndarray or kind is np.memmap:
            return self.reduce_array(obj)
        self.trail.append(obj)
        for number, shared in enumerate(global_generators()):
            if obj is shared:  # `from random import choice` holds it, and a copy would never be reseeded
                return _global_generator, (number, kind)
        if is_generator(obj):
            self.generators.append(obj)
        if kind is types.CodeType:
            self.files.add(obj.co_filename)
        if kind is Sealed:
            self.sealed.append(obj)
        reduced = handles.reduce_handle(obj)
        if reduced is NotImplemented:
            reduced = super().reducer_override(obj)
        if reduced is NotImplemented and issubclass(kind, (type, types.FunctionType, types.ModuleType)):
            self.homes.add(modules.home_of(obj) or "")
        elif reduced is NotImplemented and self.quickened < _MOST_QUICKENED and _pickles_by_default(kind):
            self.quickened += 1
            reduced = _with_quick_attributes(obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL))
        if reduced is NotImplemented and destructors.has_destructor(kind) and kind not in self.dispatch_table:
            reduced = obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if reduced is not NotImplemented and destructors.has_destructor(kind):
            return destructors.without_destructor(reduced)
        return reduced

    def reduce_array(self, array: NDArray[Any]) -> Reduced:
        if (mapped := handles.reduce_memmap(array)) is not NotImplemented:
            return mapped
        if (shared := self.views.reduce(array)) is not NotImplemented:
            return shared
        if array.nbytes < shelf.LARGE or array.dtype.hasobject:
            return np.array(array).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        span, offset, strides = shelf.raw_bytes(array)
        self.arrays.append(span)
        return np.ndarray, (array.shape, array.dtype, codec.PLACEHOLDER, offset, strides)


def _pickles_by_default(kind: Any) -> bool:
    return (
        kind.__reduce_ex__ is object.__reduce_ex__
        and kind.__reduce__ is object.__reduce__
        and kind.__dictoffset__ != 0
        and not hasattr(kind, "__setstate__")
        and kind not in Pickler.dispatch_table
    )


def _with_quick_attributes(reduced: tuple[Any, ...]) -> Reduced:
    """Unpickling fills `__dict__`, after which CPython takes a slow route to each attribute: a fifth of a hot loop."""
    return (*reduced, _set_attributes) if len(reduced) == 5 and type(reduced[2]) is dict else reduced


def _set_attributes(obj: Any, state: dict[str, Any]) -> None:
    for name, value in state.items():
        if type(name) is str and not hasattr(type(obj), name):
            object.__setattr__(obj, name, value)
        else:  # a property of that name must not be triggered
            vars(obj)[name] = value


def _global_generator(number: int, kind: type) -> Any:
    """Unpickling `kind` has imported the library."""
    return global_generators()[number]


class _Surveyor(_Shipper):
    """Takes the same walk, but sends nothing and passes over what couldn't be sent."""

    issues_tokens = False

    def reduce_array(self, array: NDArray[Any]) -> Reduced:
        return array.__reduce__() if array.dtype.hasobject else (list, ())

    def reducer_override(self, obj: Any) -> Reduced:
        try:
            reduced = super().reducer_override(obj)
            if reduced is NotImplemented and not issubclass(type(obj), (type, types.FunctionType)):
                reducer = self.dispatch_table.get(type(obj))
                reduced = reducer(obj) if reducer else obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        except Exception:
            return list, ()
        return (list, ()) if isinstance(reduced, str) and obj is not list else reduced


@contextlib.contextmanager
def _unimportable_by_value(own: dict[str, types.ModuleType]) -> Iterator[dict[str, types.ModuleType]]:
    """A module that workers can't import travels as the script does. Gives the others."""
    if getattr(script := sys.modules.get("__mp_main__"), "__name__", "") == "__mp_main__":
        own = {**own, "__mp_main__": script}  # type: ignore[dict-item]  # its name in a child of multiprocessing
    importable = {name: module for name, module in own.items() if modules.is_importable(name, module)}
    importable.pop("__mp_main__", None)
    with _by_value_lock, contextlib.ExitStack() as stack:
        for name in own.keys() - importable.keys() - cloudpickle.list_registry_pickle_by_value():
            if own[name].__name__ == name:
                cloudpickle.register_pickle_by_value(own[name])
                stack.callback(cloudpickle.unregister_pickle_by_value, own[name])
        yield importable


def _name_generators(
    inside: list[Any], own: dict[str, types.ModuleType], reached: set[str]
) -> tuple[NamedGenerators, dict[str, list[tuple[Path, int]]]]:
    """Name each generator once, and say where in the user's modules it stands."""
    named = [(str(number), generator) for number, generator in enumerate(inside)]
    numbers = {id(generator): number for number, generator in enumerate(inside)}
    places: dict[str, list[tuple[Path, int]]] = {}
    for name in sorted(own):
        for path, generator in settings.module_generators(own[name], thorough=name in reached):
            if numbers.setdefault(id(generator), len(named)) == len(named):
                named.append((name + "".join(map(str, path)), generator))
            places.setdefault(name, []).append((path, numbers[id(generator)]))
    return named, places


def survey(value: Any) -> NamedGenerators:
    """The generators that `pack` would find, under the same names."""
    with _unimportable_by_value(modules.own_modules()) as own:
        surveyor = _Surveyor(Discard(), (), [])
        with contextlib.suppress(Exception):  # what no worker could be sent has no bytes to agree with
            surveyor.dump(value)
        return _name_generators(surveyor.generators, own, modules.reached(surveyor.homes | surveyor.functions.submodules, own))[0]


def pack(value: Any, roots: Sequence[tuple[str, Any]]) -> Packing:
    """`roots` names the user's objects inside the value, for errors."""
    arrays: list[NDArray[np.uint8]] = []
    file = io.BytesIO()
    shipper = _Shipper(file, (), arrays)
    everything = modules.own_modules()
    with _unimportable_by_value(everything) as own:
        try:
            shipper.dump(value)
            reached = modules.reached(shipper.homes | shipper.functions.submodules, own)
            generators, places = _name_generators(shipper.generators, own, reached)
            shipper.dump(generators)  # the same pickler, so that they stay the same objects
        except Exception as error:
            raise _refusal(error, roots, list(reversed(shipper.trail))) from error
        main = file.getvalue(), range(len(arrays))
        state = {
            name: _pack_settings(settings.plain_settings(module, own, name in reached), shipper.classes, arrays)
            for name, module in own.items()
        }
    imports = modules.installed(reached, everything)
    state |= {name: _pack_settings(found, {}, arrays) for name, found in settings.of_libraries()}
    versions = {name: modules.version_of(name, module) for name, module in own.items()}
    cells = {name: entry for name in shipper.files if (entry := linecache.cache.get(name, ()))[1:2] == (None,)}
    shipment = Shipment(main, state, places, versions, cells)
    return Packing(shipment, arrays, shipper.classes, imports, shipper.sealed, shipper.homes)


def _pack_settings(
    found: Iterator[tuple[Path, Any]], classes: dict[int, type], arrays: list[NDArray[np.uint8]]
) -> tuple[bytes, range]:
    file, first = io.BytesIO(), len(arrays)
    shipper = _Shipper(file, classes, arrays)
    shipper.dump([(tuple(map(tuple, path)), value) for path, value in found])  # plain tuples pickle faster
    classes.update(shipper.classes)
    return file.getvalue(), range(first, len(arrays))


def _refusal(error: Exception, roots: Sequence[tuple[str, Any]], suspects: list[Any]) -> ShippingError:
    found = find_path(roots, suspects)
    what = "something in the pipeline" if found is None else f"`{found[0]}` (a {type(found[1]).__qualname__})"
    return ShippingError(
        f"{what} can't be sent to a worker process: {error}. Have each worker make its own with "
        "fl.per_worker(lambda: ...), or keep the work in this process with workers=fl.Threads(n) or workers=0."
    )


class Unpacker:
    """Rebuilds a shipment, and gives each of the user's modules its state as soon as it is imported."""

    def __init__(self, shipment: Shipment, arrays: Sequence[memoryview]) -> None:
        self._shipment, self._arrays = shipment, arrays
        self._unset = set(shipment.settings)
        self._generators: NamedGenerators = []
        self._classes: list[type] = []
        self._refilled: dict[int, Any] = {}

    def unpack(self) -> tuple[Any, NamedGenerators]:
        self._forget_reloaded_modules()
        linecache.cache.update(self._shipment.cells)
        unpickler = self._unpickler(*self._shipment.main)
        value, self._generators = unpickler.load(), unpickler.load()
        self._classes = received_classes()  # a later task may name one that nothing else here holds
        for name in self._shipment.settings.keys() & sys.modules.keys():
            self._restore(name)
        return value, self._generators

    def _forget_reloaded_modules(self) -> None:
        """If the user has reloaded one, all of theirs are imported anew, since they hold parts of each other."""
        versions = self._shipment.versions
        if any(_imported_versions.get(name, version) != version for name, version in versions.items()):
            for name in versions:
                sys.modules.pop(name, None)
        if not versions.items() <= _imported_versions.items():
            importlib.invalidate_caches()  # a module's file may be newer than this process's look at its folder
        _imported_versions.update(versions)

    def hook_for(self, name: str) -> Callable[[], None] | None:
        """For an `ImportWatcher`."""
        return (lambda: self._imported(name)) if name in self._unset else None

    def _imported(self, name: str) -> None:
        # Early, for the modules that import it; one whose classes are not all defined yet gets a second chance.
        with contextlib.suppress(AttributeError, ImportError, KeyError):
            self._restore(name)

    def _restore(self, name: str) -> None:
        module = sys.modules[name]
        if name in self._unset:
            for path, value in self._unpickler(*self._shipment.settings[name]).load():
                settings.assign(module, path, value, self._refilled)
            self._unset.discard(name)
        for path, number in self._shipment.generator_places.get(name, ()) if self._generators else ():
            settings.assign(module, path, self._generators[number][1], self._refilled)

    def _unpickler(self, pickled: bytes, arrays: range) -> pickle.Unpickler:
        return pickle.Unpickler(io.BytesIO(pickled), buffers=self._arrays[arrays.start : arrays.stop])
