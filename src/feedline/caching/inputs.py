"""What a filled cache depends on besides its key: the files that its values name, and what its code really read.

These can't be in the key, since only filling the cache shows what they are. So they are stored with the table, each
with its size and time or with a digest, and are compared with the present before the table is used.
"""

import importlib
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import xxhash

from feedline.caching.fingerprint import Fingerprinter
from feedline.caching.named_files import NamedFiles, Versions, versions_of
from feedline.caching.reads import Reads

_MOST_RECORDED = 200
_VARIABLE, _MODULE = "the environment variable ", "the module "


class Inputs(NamedTuple):
    """As they were when the cache was filled."""

    digest: str
    outputs: list[str]  # named files that the filling changed, as a log would be. They are not watched.
    some: Versions  # enough to say, in most cases, which one has changed
    read: Sequence[str] = ()  # paths that no value names, and words for variables and modules

    def change(self, named: Versions) -> str | None:
        """Words for what has changed, if anything has."""
        now = {**_versions_now(self.read), **named}
        if _digest(_without(now, self.outputs)) == self.digest:
            return None
        for name, version in self.some.items():
            if name not in now:
                return f"{name} is gone"
            if now[name] != version:
                return f"{name} has changed"
        return "one of the files that it names or reads is new or has changed"


class InputWatch:
    """Begins before a cache is filled, and says afterwards what its inputs were."""

    def __init__(self, files: NamedFiles) -> None:
        self._files, self._environment = files, dict(os.environ)
        self.named = files.versions()

    def inputs(self, reads: Reads, earlier: Sequence[Inputs]) -> Inputs:
        """`earlier` are those of the tables that this one was made from."""
        before, after = self.named, self._files.versions()
        outputs = {path for path in before.keys() | after.keys() if before.get(path) != after.get(path)}
        outputs.update(*(each.outputs for each in earlier))
        variables = [name for name in reads.variables if os.environ.get(name) == self._environment.get(name)]
        names = {_VARIABLE + name for name in variables} | {_MODULE + name for name in reads.modules}
        names.update(reads.files.keys() - reads.written, *(each.read for each in earlier))
        read = sorted(names - before.keys() - outputs)
        # A file counts as it was when it was opened. One that has gone since then was a temporary one.
        versions = {name: reads.files.get(name) or now for name, now in _versions_now(read).items()}
        watched = _without({**versions, **before}, outputs)
        return Inputs(_digest(watched), sorted(outputs), dict(watched[-_MOST_RECORDED:]), read)


def _versions_now(names: Iterable[str]) -> Versions:
    """For the names in `Inputs.read`."""
    found, paths = {}, []
    for name in names:
        if name.startswith(_VARIABLE):
            found[name] = [_number(os.environ.get(name.removeprefix(_VARIABLE)))]  # the value may be a secret
        elif name.startswith(_MODULE):
            found[name] = [_number(_module_digest(name.removeprefix(_MODULE)))]
        else:
            paths.append(name)
    return {**found, **versions_of(paths)}


def _module_digest(name: str) -> str | None:
    try:
        module = importlib.import_module(name)
    except Exception:  # the function will say so itself, if it gets there
        return None
    return Fingerprinter(NamedFiles(), keeps_random_state=False).digest(module)


def _without(versions: Versions, outputs: Iterable[str]) -> list[tuple[str, list[int]]]:
    return [(name, versions[name]) for name in sorted(versions.keys() - outputs)]


def _number(value: str | None) -> int:
    return xxhash.xxh32_intdigest(ascii(value).encode())


def _digest(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(value).encode())
