"""Compares the globals of installed libraries in a worker with those in the script.

A difference may be a setting that the worker lacks, or only a cache or a counter. So it is reported and never copied.
"""

import contextlib
import importlib
import re
import reprlib
import sys
from collections.abc import Callable
from typing import Any

import feedline as fl
from feedline.cli.findings import Mismatch
from feedline.introspection import modules, origins

Globals = dict[str, dict[str, str]]  # by module and name: each value as text

_BOOKKEEPING = re.compile(r"^__|cache|count|pid|initiali[sz]ed|loaded|_time$|thread|lock|warn(ed|ing)", re.IGNORECASE)
_INDENTED_IMPORT = re.compile(rb"^[ \t]+(?:from|import) +([\w.]+)", re.MULTILINE)
_MOST_ITEMS = 1000
_ADDRESSES = range(1 << 46, 1 << 47)  # of what a 64-bit process maps. torch keeps some as plain numbers.
_ATOMS = (type(None), bool, int, float, complex, str, bytes, range)

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 200


def compare(objects: object, setup: Callable[[], object] | None, timeout: float) -> list[Mismatch]:
    """For the libraries that a worker imports when it is sent these objects of the user's."""
    imported_later = _imported_in_functions()

    def look(_: int) -> Globals:
        for name in imported_later:
            with contextlib.suppress(Exception):
                importlib.import_module(name)
        return _read_globals() if objects is not None else {}  # naming them makes them travel

    with fl.Loader(fl.source([0]).map(look), workers=1, seed=0, timeout=timeout, setup=setup) as loader:
        [in_worker] = loader
    found = []
    for module, values in _read_globals().items():
        for name, value in values.items() if module in in_worker else ():
            theirs = in_worker[module].get(name, "not set")
            if theirs != value:
                found.append(Mismatch(f"{module}.{name}", *_where_they_differ(value, theirs)))
    return sorted(found)


def _imported_in_functions() -> list[str]:
    texts = (origins.text_of(module.__file__ or "") or b"" for module in modules.own_modules().values())
    names = {name.decode() for text in texts for name in _INDENTED_IMPORT.findall(text)}
    return sorted(name for name in names if name in sys.modules and not modules.is_users_module(name))


def _read_globals() -> Globals:
    found: Globals = {}
    for name, module in sys.modules.copy().items():
        package = name.partition(".")[0]
        if package in sys.stdlib_module_names or package == "feedline" or modules.is_users_module(name):
            continue
        found[name] = {
            key: text
            for key, value in modules.namespace_of(module).copy().items()
            if not _BOOKKEEPING.search(key) and (text := _as_text(value)) is not None
        }
    return found


def _as_text(value: Any) -> str | None:
    """A line for each item of a container. Of an entry in a registry that is no plain value, only the key counts."""
    kind = type(value)
    if kind is int and value in _ADDRESSES:
        return None
    if kind in _ATOMS:
        return _brief.repr(value)
    if kind not in (dict, list, tuple, set) or len(value) > _MOST_ITEMS:
        return None
    if kind is dict:
        entries = [(key, each) for key, each in list(value.items()) if type(key) is str]
        lines = [f"{key!r}: {_brief.repr(each) if type(each) in _ATOMS else '...'}" for key, each in entries]
    else:
        lines = [_brief.repr(each) for each in list(value) if type(each) in _ATOMS]
    return "\n".join([kind.__name__, *sorted(lines)])


def _where_they_differ(script: str, worker: str) -> tuple[str, str]:
    """Two containers of one type are shown by the items that only one of them has."""
    (kind, *ours), (other_kind, *theirs) = script.split("\n"), worker.split("\n")
    if kind != other_kind:
        return kind, other_kind
    only_ours = ", ".join(item for item in ours if item not in theirs)
    only_theirs = ", ".join(item for item in theirs if item not in ours)
    return f"{{{only_ours}}}", f"{{{only_theirs}}}"
