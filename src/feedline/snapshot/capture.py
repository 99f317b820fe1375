"""Takes a snapshot: the user's objects, as they are at one moment, in a form that another process can rebuild.

`pack` is for clean workers. `survey` is for forks and for `workers=0`, which have the objects already, and only need to
know the generators among them by the same names.

The pipeline is pickled first, because that shows which modules its code leads to. Those, and the ones that it may
import when it runs, are *near*. The user's other modules are *distant*: they are described too, but with limits on
size.
"""

import contextlib
import io
import linecache
import pickle
import sys
import threading
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from feedline import frameworks
from feedline.errors import ShippingError
from feedline.introspection import modules, origins
from feedline.introspection.code import nested_code
from feedline.introspection.objects import find_path
from feedline.introspection.pickle_walk import Discard
from feedline.pickling.pickler import Reduced, is_sent_by_value
from feedline.randomness import search
from feedline.randomness.kinds import ClassAttribute, numbered
from feedline.randomness.search import Path
from feedline.snapshot import log_settings, patches, plugins, script_classes, settings
from feedline.snapshot.descriptions import Description, Pickled
from feedline.snapshot.module_state import Describer, GeneratorFinder, Own
from feedline.snapshot.pickler import SnapshotContext, SnapshotPickler
from feedline.snapshot.sealed import Sealed
from feedline.snapshot.sentinels import Sentinels

NamedGenerators = list[tuple[str, Any]]

_by_value_lock = threading.RLock()


@dataclass
class Contents:
    """What travels. `rebuilding.py` opens it."""

    main: tuple[bytes, range]  # the pipeline and then its generators, with the numbers of their lifted arrays
    modules: dict[str, Description]  # the user's own, as `module_state.py` describes them
    sources: dict[str, origins.Source]
    versions: dict[str, int]
    generator_places: dict[str, list[tuple[Path, int]]]
    cells: dict[str, Any]  # linecache's entries for code that is in no file, as in a notebook
    script_classes: script_classes.Packed
    settings: list[tuple[str, Pickled]]  # a library's module, and a function with arguments that writes a setting
    patches: dict[patches.Place, Pickled | str]  # or why one can't travel
    plugins: dict[str, frozenset[str]]
    logging: log_settings.Logging
    filters: list[log_settings.Filter]


@dataclass
class Capture:
    """A contents, and what stays with its sender."""

    contents: Contents
    arrays: list[NDArray[np.uint8]]
    classes: dict[int, type]  # sent by value, and kept alive here for the results that will name them
    imports: list[str]  # the installed modules that it needs
    sealed: list[Sealed]
    homes: set[str]  # of the classes and functions that it names


class _Surveyor(SnapshotPickler):
    """Takes the same walk, but sends nothing and passes over what couldn't be sent."""

    issues_tokens = False

    def reduce_array(self, array: NDArray[Any]) -> Reduced:
        return array.__reduce__() if array.dtype.hasobject else (list, ())

    def reducer_override(self, obj: object) -> Reduced:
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
        yield {name: module for name, module in importable.items() if not is_sent_by_value(name)}


class _Generators:
    """Names each generator once, and says where in the user's modules it stands."""

    def __init__(self, inside: list[Any], own: Own, reached: set[str]) -> None:
        self.named = numbered(inside)
        self.places: dict[str, list[tuple[Path, int]]] = {}
        self._numbers = {_identity(generator): number for number, generator in enumerate(inside)}
        for name in sorted(own):
            for path, generator in search.find(own[name], thorough=name in reached):
                number = self.number_of(generator, name + "".join(map(str, path)), False)
                self.places.setdefault(name, []).append((path, number))

    def number_of(self, generator: object, name: str, is_distant: bool) -> int:
        """The generator's place in `named`. The first name that it is met under is the one that it keeps."""
        if _identity(generator) not in self._numbers:
            package = type(generator).__module__.partition(".")[0]
            if is_distant and package in frameworks.ADAPTERS:
                raise TypeError(f"it holds a generator for which every worker would have to import {package}")
            self._numbers[_identity(generator)] = len(self.named)
            self.named.append((name, generator))
        return self._numbers[_identity(generator)]


def _identity(generator: object) -> object:
    return generator if isinstance(generator, ClassAttribute) else id(generator)


class _Modules:
    """The user's modules, after a walk over the pipeline has shown which of them it leads to."""

    def __init__(self, pickler: SnapshotPickler, own: Own) -> None:
        self.reached = modules.reached(pickler.homes, own)
        self.generators = _Generators(pickler.generators, own, self.reached)
        near = self.reached | _mentioned(pickler.codes, own, self.reached)
        # Nearest first, since a worker imports the module in which an object that several hold is described.
        in_order = sorted(own, key=lambda name: (name not in self.reached, name not in near))
        self.is_distant = {name: name not in near for name in in_order}


def _mentioned(codes: list[types.CodeType], own: Own, reached: set[str]) -> set[str]:
    """The user's modules that a function of the pipeline may import when it runs, and those that they refer to."""
    if own.keys() <= reached:
        return set()
    words = {part for code in codes for each in nested_code(code) for name in each.co_names for part in name.split(".")}
    for name in reached & own.keys():
        words |= origins.imported_words(own[name])
    return modules.reached([name for name in own if name.rpartition(".")[2] in words], own)


def survey(value: object, exact: bool = False) -> NamedGenerators:
    """The generators that `pack` would find, under the same names, for workers that need no pickle.

    A generator's name is its place in the order in which a pickler meets them. So this runs one too, into a file that
    keeps nothing.

    Args:
        value: The pipeline's program.
        exact: Look into every module again. Otherwise, one that the pipeline's code doesn't lead to, and that held no
            generator, is passed over until one of its globals is assigned. Forks need this, since a generator that is
            overlooked repeats itself in each; in the user's own process it just goes on drawing.
    """
    with _unimportable_by_value(modules.own_modules()) as own:
        surveyor = _Surveyor(Discard(), SnapshotContext(Sentinels(own), {}))
        with contextlib.suppress(Exception):  # what no worker could be sent has no bytes to agree with
            surveyor.dump(value)
        found = _Modules(surveyor, own)
        finder = GeneratorFinder(surveyor.context, own, found.generators.number_of)
        for name, is_distant in found.is_distant.items():
            finder.search(name, is_distant, exact)
        return found.generators.named


def pack(value: object, roots: Sequence[tuple[str, Any]]) -> Capture:
    """Take a snapshot. If it holds shared objects, this must be called inside `Lender.lending`.

    Args:
        value: The pipeline's program.
        roots: The user's objects inside the value, by the names that errors use.

    Raises:
        ShippingError: Something in the value can't be pickled.
    """
    file = io.BytesIO()
    everything = modules.own_modules()
    with _unimportable_by_value(everything) as own:
        context = SnapshotContext(Sentinels(own), patches.find(everything))
        pickler = SnapshotPickler(file, context)
        _dump(pickler, value, roots)
        # The arrays of one pickle must be numbered in a row, and this pickle has a second part to come.
        main_arrays = context.arrays
        context.arrays = []
        states = _Modules(pickler, own)
        describer = Describer(context, own, states.generators.number_of)
        descriptions = {name: describer.describe(name, is_distant) for name, is_distant in states.is_distant.items()}
        written = [(setting.module, _pack_setting(setting, found, describer)) for setting, found in settings.read_all()]
        patched = {place: _pack_patch(place, patch, describer) for place, patch in context.patches.items()}
        logging, filters = log_settings.read_logging(describer.pickled), log_settings.read_filters(describer.pickled)
        first = len(context.arrays)
        context.arrays += main_arrays
        _dump(pickler, states.generators.named, roots)  # the same pickler, so that they stay the same objects
        by_name = script_classes.pack(context, pickler.classes)
    files = {code.co_filename for code in pickler.codes}
    contents = Contents(
        main=(file.getvalue(), range(first, len(context.arrays))),
        modules=descriptions,
        sources={name: source for name, module in own.items() if (source := origins.source_of(module))},
        versions={name: modules.version_of(name, module) for name, module in own.items()},
        generator_places=states.generators.places,
        cells={name: entry for name in files if (entry := linecache.cache.get(name, ()))[1:2] == (None,)},
        script_classes=by_name,
        settings=written,
        patches=patched,
        plugins=plugins.find(everything, own, files),
        logging=logging,
        filters=filters,
    )
    packages = {name.partition(".")[0] for name in states.reached}
    due_plugins = {name for name, hosts in contents.plugins.items() if hosts <= packages}
    imports = modules.installed(states.reached | due_plugins, everything)
    classes = {**context.classes, **pickler.classes}
    return Capture(contents, context.arrays, classes, imports, context.sealed, pickler.homes | context.homes)


def _pack_setting(setting: settings.Setting, value: object, describer: Describer) -> Pickled:
    """A setting that can't travel is an error only in a worker that imports its library."""
    try:
        return describer.pickled((setting.write, (*setting.arguments, value)), setting.module)
    except Exception as error:
        reason = f"the settings of {setting.module} can't be sent to a worker process: {error}"
        return describer.pickled((settings.refuse, (reason,)), setting.module)


def _pack_patch(place: patches.Place, patch: object, describer: Describer) -> Pickled | str:
    """The patch's pickle, or why it has none."""
    try:
        return describer.pickled(patch, str(place))
    except Exception as error:
        return f"your patch holds something that can't be pickled ({error})"


def _dump(pickler: SnapshotPickler, value: object, roots: Sequence[tuple[str, object]]) -> None:
    """Pickle the value, or raise an error that names the object at fault as the user would write it."""
    try:
        pickler.dump(value)
    except Exception as error:
        what = "something in the pipeline"
        if (found := find_path(roots, list(reversed(pickler.trail)))) is not None:
            what = f"`{found[0]}` (a {type(found[1]).__qualname__})"
        raise ShippingError(
            f"{what} can't be sent to a worker process: {error}. Have each worker make its own with "
            "fl.per_worker(lambda: ...), or keep the work in this process with workers=fl.Threads(n) or workers=0."
        ) from error
