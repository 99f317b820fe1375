"""Remembers the user's own modules as they were imported, so that workers run that code and not a file edited since.

Importing feedline puts a finder before Python's own. It finds what that one would, and for a module of the user's it
keeps the source. In a worker, it serves the sources that the snapshot brought.
"""

import contextlib
import functools
import importlib.util
import re
import sys
import types
import weakref
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from typing import NamedTuple

from feedline.introspection import modules


class Source(NamedTuple):
    """A module's file, with the text that was imported."""

    file: str
    text: bytes
    folders: list[str] | None  # of a package


_texts: dict[str, bytes] = {}  # by file
_addresses: dict[str, dict[str, int]] = {}  # by module: the id of each global when the import had ended
served: dict[str, Source] = {}  # in a worker, by module


def text_of(file: str) -> bytes | None:
    """As it was imported. A file that was imported past the finder is read when it is first asked for."""
    if file not in _texts:
        with contextlib.suppress(OSError):
            _texts[file] = Path(file).read_bytes()
    return _texts.get(file)


def source_of(module: types.ModuleType) -> Source | None:
    """What a worker needs to import the module as it was imported here, if it has a readable file."""
    spec = vars(module).get("__spec__")
    if spec is None or spec.origin is None or (text := text_of(spec.origin)) is None:
        return None
    folders = spec.submodule_search_locations
    return Source(spec.origin, text, None if folders is None else list(folders))


def imported_words(module: types.ModuleType) -> frozenset[str]:
    """The words on the lines of its source that import something, also inside functions."""
    source = source_of(module)
    return _imported_words(source.text if source else b"")


@functools.lru_cache(maxsize=4096)
def _imported_words(text: bytes) -> frozenset[str]:
    lines = [line for line in text.decode(errors="replace").splitlines() if "import" in line]
    return frozenset(re.findall(r"\w+", " ".join(lines)))


def was_rebound(module_name: str, name: str, value: object) -> bool:
    """Whether the global is known to have been another object when its module was imported."""
    return _addresses.get(module_name, {}).get(name, id(value)) != id(value)


def _note_addresses(name: str) -> None:
    namespace = modules.namespace_of(sys.modules.get(name))
    _addresses[name] = {key: id(value) for key, value in namespace.copy().items()}


class _Loader(SourceFileLoader):
    """Python's loader of source files, which also notes the text, or in a worker uses the one that was sent."""

    def get_code(self, fullname: str) -> types.CodeType | None:
        _texts.pop(self.path, None)
        text, source = text_of(self.path), served.get(fullname)
        if source is not None and source.file == self.path and source.text != text:
            _texts[self.path] = source.text
            return self.source_to_code(source.text, self.path)
        code = super().get_code(fullname)
        # A module's code is freed once it has run. Overriding `exec_module` would put a frame into tracebacks.
        weakref.finalize(code, _note_addresses, fullname).atexit = False
        return code


class _Finder:
    """Gives the user's modules a `_Loader`, and leaves all others to the finders after it."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if (source := served.get(name)) is not None:
            return importlib.util.spec_from_file_location(
                name, source.file, loader=_Loader(name, source.file), submodule_search_locations=source.folders
            )
        if path is not None and not any(modules.is_own_path(folder) for folder in path if isinstance(folder, str)):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or type(spec.loader) is not SourceFileLoader or not modules.is_own_file(spec.origin):
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec


FINDER = _Finder()


def _watch() -> None:
    """Install the finder, and note the modules that were imported before feedline was."""
    if PathFinder in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), FINDER)
    for name, module in modules.own_modules().items():
        source_of(module)
        _note_addresses(name)
    script = modules.namespace_of(sys.modules.get("__main__")).get("__file__")
    if isinstance(script, str):
        text_of(script)


_watch()
