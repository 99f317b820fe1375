"""The source of the user's own modules, for workers on machines that don't have the files.

It travels with each snapshot, and not in Ray's runtime_env, which is fixed when the job starts and would put the
modules under other paths.
"""

import importlib.abc
import linecache
import os
import pkgutil
import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from feedline.introspection import modules, origins


class _Source(NamedTuple):
    file: str | None  # None for a folder that is a package without `__init__.py`
    code: bytes
    folders: list[str] | None  # of a package


class OwnCode:
    """The source of the user's modules. Unpickling it lets a process import them, from memory and under their paths."""

    def __init__(self) -> None:
        self._sources: dict[str, _Source] = {}
        self._versions: dict[str, int] = {}
        self._searched: set[str] = set()

    def refresh(self) -> None:
        """Takes those that are loaded, and those that a function could import later."""
        folders = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
        self._add_tree("", self._unsearched(filter(modules.is_own_path, folders)), None)
        for name, module in modules.own_modules().items():
            version = modules.version_of(name, module)
            if self._versions.get(name) != version and modules.is_importable(name, module):
                self._versions[name] = version
                self._add_loaded(name)

    def _unsearched(self, folders: Iterable[str]) -> list[str]:
        fresh = [folder for folder in folders if os.path.realpath(folder) not in self._searched]
        self._searched.update(map(os.path.realpath, fresh))
        return fresh

    def _add_loaded(self, name: str) -> None:
        self._add(name, getattr(sys.modules.get(name), "__spec__", None))
        package = name.rpartition(".")[0]
        if package and package not in self._sources:
            self._add_loaded(package)

    def _add_tree(self, prefix: str, folders: list[str], search_path: list[str] | None) -> None:
        for found in pkgutil.iter_modules(folders, prefix):
            if found.name.rpartition(".")[2] != "__main__":
                self._add(found.name, modules.find_spec(found.name, search_path))

    def _add(self, name: str, spec: ModuleSpec | None) -> None:
        if spec is None or (spec.origin is not None and not modules.is_own_file(spec.origin)):
            return
        folders = None if spec.submodule_search_locations is None else list(spec.submodule_search_locations)
        code = origins.text_of(spec.origin) if spec.origin else b""
        if code is not None:  # what this process can't read it couldn't import either
            self._sources[name] = _Source(spec.origin, code, folders)
        if folders:
            self._add_tree(f"{name}.", self._unsearched(filter(modules.is_own_path, folders)), folders)

    def __reduce__(self) -> tuple[Any, ...]:
        script = getattr(sys.modules.get("__main__"), "__file__", None) or ""
        return _arrived, (self._sources, script, linecache.getlines(script))


class _Importer(importlib.abc.SourceLoader):
    def __init__(self) -> None:
        self.sources: dict[str, _Source] = {}
        self.files: dict[str | None, bytes] = {}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if (source := self.sources.get(name)) is None:
            return None
        spec = ModuleSpec(name, self if source.file else None, origin=source.file)
        spec.submodule_search_locations, spec.has_location = source.folders, bool(source.file)
        return spec

    def get_filename(self, fullname: str) -> str:
        return self.sources[fullname].file or ""

    def get_data(self, path: str) -> bytes:
        return self.files[path] if path in self.files else Path(path).read_bytes()

    def get_resource_reader(self, name: str) -> Any:
        """For `importlib.resources`, where the node has the files."""
        return SourceFileLoader(name, self.get_filename(name)).get_resource_reader(name)


_importer = _Importer()


def _arrived(sources: dict[str, _Source], script: str, lines: list[str]) -> None:
    _importer.sources, _importer.files = sources, {source.file: source.code for source in sources.values()}
    if _importer not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(origins.FINDER), _importer)
    linecache.cache[script] = sum(map(len, lines)), None, lines, script  # for tracebacks
