"""In a worker: rebuilds a snapshot, and gives each module its state as soon as it is imported.

A worker imports only what the pipeline needs, and it can't know all of that beforehand, since a task may import more.
So most of a snapshot is a list of *actions*, each of which waits for some modules: write this setting, apply this
patch, import this plug-in. An `ImportWatcher` reports the end of each import, and whatever has become due is done then,
before the importing code goes on.
"""

import contextlib
import functools
import importlib
import io
import linecache
import pickle
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from feedline.introspection import modules, objects, origins
from feedline.pickling.pickler import received_classes
from feedline.snapshot import log_settings, module_restorer, patches, script_classes
from feedline.snapshot.capture import Contents, NamedGenerators
from feedline.snapshot.descriptions import Pickled
from feedline.snapshot.missing import Missing
from feedline.snapshot.module_restorer import NotYet, Restorer

Action = tuple[frozenset[str], Callable[[], object]]  # the modules that it waits for, and what to do then

_imported_versions: dict[str, int] = {}


class Rebuilder:
    """Serves one snapshot, for as long as the worker runs its tasks.

    Args:
        contents: The snapshot.
        arrays: The bytes of the arrays that were lifted out of its pickles.
    """

    def __init__(self, contents: Contents, arrays: Sequence[memoryview]) -> None:
        self._contents, self._arrays = contents, arrays
        self._restorer = Restorer(contents.modules, arrays)
        self._generators: NamedGenerators = []
        self._classes: list[type] = []
        self._waiting = self._actions()
        self._is_loading, self._is_acting, self._has_imported = True, False, False
        libraries = {each.library for each in contents.filters} | set(contents.logging.loggers)
        # A library that is imported adds its own handlers and filters, which the user's must then replace.
        self._loud = {name.partition(".")[0] for name in libraries if name}
        self._logs = log_settings.Writer(contents.logging, contents.filters, self._restorer.load)
        self._outermost = ""  # the latest import that began while no other was under way
        awaited = {name for names, _ in self._waiting + self._plugins() for name in names}
        awaited.update(home for _, pickled in contents.settings for home in pickled.homes)
        self._watched = {*contents.modules, *awaited, *self._loud, *(name.partition(".")[0] for name in awaited)}

    def _actions(self) -> list[Action]:
        """In order: what a patch replaces is noted before anything can change it."""
        contents = self._contents
        actions: list[Action] = []
        for place in contents.patches:
            actions.append((frozenset({place.module}), functools.partial(patches.note_original, place)))
        for module, pickled in contents.settings:
            actions.append((frozenset({module}), functools.partial(self._write_setting, module, pickled)))
        for place, patch in contents.patches.items():
            actions.append((frozenset({place.module}), functools.partial(self._patch, place, patch)))
        return actions

    def unpack(self) -> tuple[Any, NamedGenerators]:
        """Give the pipeline's program and its generators. `hook_for` must be hearing of imports already.

        The modules that the worker has from earlier passes are restored first, since unpickling may run their code.
        """
        contents = self._contents
        self._forget_reloaded_modules()
        origins.served.update(contents.sources)
        linecache.cache.update(contents.cells)
        script_classes.serve(contents.script_classes)
        patches.undo_all()
        self._logs.begin()
        warnings.simplefilter("ignore")  # until the end of this: the user's process has seen those of the imports
        self._act()
        self._restorer.restore_loaded()
        if self._restorer.has_replaced:
            self._forget_modules_of_this_worker()
        pickled, arrays = contents.main
        unpickler = pickle.Unpickler(io.BytesIO(pickled), buffers=self._arrays[arrays.start : arrays.stop])
        value, self._generators = unpickler.load(), unpickler.load()
        self._classes = received_classes()  # a later task may name one that nothing else here holds
        self._restorer.generators = [generator for _, generator in self._generators]
        self._waiting += self._plugins()
        self._act()
        if self._has_imported or self._restorer.is_incomplete:
            # An import may have changed what was put right before it, as the user's own did once.
            self._restorer.restore_loaded()
            self._waiting = self._actions() + self._plugins()
            self._act()
        self._place_generators(list(contents.modules))
        self._is_loading = False
        self._write_logging()
        return value, self._generators

    def close(self) -> None:
        """Undo the set-up of logging, and drop the actions that never came due."""
        self._logs.close()
        self._waiting.clear()

    def _plugins(self) -> list[Action]:
        return [(hosts, functools.partial(_import_plugin, name)) for name, hosts in self._contents.plugins.items()]

    def _forget_reloaded_modules(self) -> None:
        """If the user has reloaded one, all of theirs are imported anew, since they hold parts of each other."""
        versions = self._contents.versions
        if any(_imported_versions.get(name, version) != version for name, version in versions.items()):
            module_restorer.forget()
            for name in versions:
                sys.modules.pop(name, None)
        if not versions.items() <= _imported_versions.items():
            importlib.invalidate_caches()  # a module's file may be newer than this process's look at its folder
        _imported_versions.update(versions)

    def _forget_modules_of_this_worker(self) -> None:
        """Those of the user's that only a task has imported. What they did to the others has just been undone."""
        for name in modules.own_modules().keys() - self._contents.modules.keys():
            package, _, last = name.rpartition(".")
            if modules.namespace_of(sys.modules.get(package)).get(last) is sys.modules.pop(name):
                delattr(sys.modules[package], last)

    def hook_for(self, name: str) -> Callable[[], None] | None:
        """For an `ImportWatcher`."""
        if name not in self._watched:
            return None
        if not self._is_loading:
            # What this import changes is to be put right again, unlike what the user's code has changed until now.
            if not modules.is_being_imported(self._outermost):
                self._outermost = name
                self._logs.spare_changes()
            if name in self._contents.modules and not self._restorer.is_busy:
                self._restorer.spare_changes()
        if name in self._contents.modules:
            self._restorer.begun.add(name)
        return functools.partial(self._imported, name)

    def _imported(self, name: str) -> None:
        """A module that the snapshot has something for has just been run."""
        restorer = self._restorer
        restorer.imported.add(name)
        restorer.begun.discard(name)
        if name in self._contents.modules:
            self._has_imported = True
            if self._is_loading or restorer.is_busy:
                restorer.restore(name)  # as far as it can be, for the modules that import it
            if not restorer.is_busy and (restorer.is_incomplete or not self._is_loading):
                restorer.restore_loaded()
            if not self._is_loading:
                self._place_generators([name])
        self._act()
        if not self._is_loading and (name in self._loud or name in self._contents.modules):
            self._write_logging()

    def _act(self) -> None:
        """Do what no longer has to wait. An action may itself import modules, and so make others due."""
        if self._is_acting:
            return
        self._is_acting = True
        try:
            tried: list[Action] = []
            while due := [action for action in self._waiting if action not in tried and self._is_due(action)]:
                for action in due:
                    tried.append(action)
                    with contextlib.suppress(NotYet):
                        action[1]()
                        self._waiting.remove(action)
        finally:
            self._is_acting = False

    def _is_due(self, action: Action) -> bool:
        """Whether its modules, and the packages that they are in, have all been imported to their end."""
        return all(
            name in sys.modules and not any(map(self._restorer.is_unfinished, _with_packages(name)))
            for name in action[0]
        )

    def _write_setting(self, module: str, pickled: Pickled) -> None:
        if any(self._restorer.is_unfinished(name) for home in pickled.homes for name in _with_packages(home)):
            raise NotYet  # an entry is from a library that is importing this one, and hasn't defined it yet
        write, arguments = self._restorer.load(pickled)
        write(sys.modules[module], *arguments)

    def _patch(self, place: patches.Place, patch: Pickled | str) -> None:
        if isinstance(patch, str):
            patches.apply(place, Missing(str(place), patch))
        else:
            patches.apply(place, self._restorer.load(patch))

    def _write_logging(self) -> None:
        self._logs.write_loggers()
        with contextlib.suppress(NotYet):  # the end of that import comes back here
            self._logs.write_filters()

    def _place_generators(self, names: list[str]) -> None:
        """For those in objects that stayed as they were imported."""
        for name in filter(sys.modules.__contains__, names):
            for path, number in self._contents.generator_places.get(name, ()):
                objects.assign(sys.modules[name], path, self._generators[number][1])


def _with_packages(name: str) -> Iterator[str]:
    while name:
        yield name
        name = name.rpartition(".")[0]


def _import_plugin(name: str) -> None:
    # The pipeline doesn't name it, so it may well be of no use here: it may need a GPU, or be on no other machine.
    with contextlib.suppress(Exception):
        importlib.import_module(name)
