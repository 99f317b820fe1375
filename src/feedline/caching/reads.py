"""Records what the code before a cache really reads while it fills: files, environment variables and modules.

`recorded` changes a plan in two places. In a worker, each task runs inside a `_Recorder`, which hears Python's audit
events and the calls of a few functions, and its result carries the record back. In the user's process, a `_Collector`
adds the records up as the results go by. So this works on every kind of worker.
"""

import collections
import contextlib
import dataclasses
import functools
import importlib.util
import os
import sys
import types
from collections.abc import Callable, Generator, Iterator
from typing import Any, cast

from feedline.errors import private
from feedline.introspection.modules import is_own_path, own_modules
from feedline.introspection.spying import Spy, Tap
from feedline.plan.compiler import Plan
from feedline.tasks.bookmarks import Bookmark, ResumeLog
from feedline.tasks.program import Program, Stream
from feedline.tasks.sequential import Chunks, Runner, SequentialNode
from feedline.tasks.task import Compute, Computed, Portion, Read, Result

_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_SYSTEM = ("/proc/", "/sys/", "/dev/")
_SCRATCH = ("TMPDIR", "TEMP", "TMP")  # a cluster gives each job its own


@dataclasses.dataclass
class Reads:
    """What one task has read, or all the tasks so far."""

    files: dict[str, list[int] | None] = dataclasses.field(default_factory=dict)  # size and time, when first opened
    written: set[str] = dataclasses.field(default_factory=set)
    variables: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    modules: set[str] = dataclasses.field(default_factory=set)  # the user's own, that were imported by name

    def add(self, later: "Reads") -> None:
        for path, version in later.files.items():
            self.files.setdefault(path, version)
        self.written |= later.written
        self.variables.update(+later.variables)
        self.modules |= later.modules


def _note_file(reads: Reads, name: object, flags: int = os.O_RDONLY) -> None:
    if not isinstance(name, (str, bytes, os.PathLike)):
        return
    with contextlib.suppress(OSError, ValueError):  # the call itself will say what is wrong
        path = os.path.join(os.getcwd(), os.fsdecode(name))
        if flags & _WRITING:
            reads.written.add(path)
        elif path not in reads.files and _may_be_data(path):
            reads.files[path] = None
            status = os.stat(path)
            reads.files[path] = [status.st_size, status.st_mtime_ns]


def _may_be_data(path: str) -> bool:
    is_system = path.startswith(_SYSTEM) and not path.startswith("/dev/shm/")
    return not (is_system or path.endswith(".py")) and is_own_path(path)


def _note_image(reads: Reads, filename: object = None, *others: object, **options: object) -> None:
    _note_file(reads, filename)


def _note_variable(reads: Reads, environment: object, key: object) -> None:
    if environment is os.environ and isinstance(key, str) and key not in _SCRATCH:
        reads.variables[key] += 1


def _note_copy(reads: Reads, environment: object) -> None:
    """A copy of the whole environment, as for a subprocess, doesn't count as reading each variable."""
    if environment is os.environ:
        reads.variables.subtract(map(os.fsdecode, list(private(os.environ, "_data", "os"))))


def _note_module(reads: Reads, name: str, package: str | None = None, level: int = 0) -> None:
    with contextlib.suppress(ImportError):
        reads.modules.add(importlib.util.resolve_name("." * level + name, package))


class _Recorder:
    """Hears the whole process while any task is recorded, since a task may hand its calls to other threads."""

    def __init__(self) -> None:
        self._active: dict[int, Reads] = {}
        self._spy = Spy(self._taps)
        sys.addaudithook(self._audit)

    @contextlib.contextmanager
    def recording(self) -> Iterator[Reads]:
        """Gives the record, which grows until the block ends."""
        reads = Reads()
        try:
            self._active[id(reads)] = reads
            with self._spy:
                yield reads
        finally:
            self._active.pop(id(reads), None)
        if reads.modules:
            reads.modules &= own_modules().keys()

    def _taps(self) -> Iterator[Tap]:
        yield self._tap(type(os.environ), "__getitem__", _note_variable)
        yield self._tap(type(os.environ), "__iter__", _note_copy)
        yield self._tap(private(importlib, "_bootstrap", "importlib"), "_gcd_import", _note_module)
        if hasattr(sys.modules.get("cv2"), "imread"):  # it opens files without Python's help
            yield self._tap(sys.modules["cv2"], "imread", _note_image)

    def _tap(self, owner: object, name: str, note: Callable[..., None]) -> Tap:
        def around(original: Callable[..., object], /, *arguments: object, **keywords: object) -> object:
            self._note(note, *arguments, **keywords)
            return original(*arguments, **keywords)

        return Tap(owner, name, "Python", around)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and self._active:
            self._note(_note_file, arguments[0], arguments[2])

    def _note(self, note: Callable[..., None], /, *arguments: object, **keywords: object) -> None:
        if not _is_importing():
            for reads in list(self._active.values()):
                note(reads, *arguments, **keywords)


def _is_importing() -> bool:
    """What a library reads as it is imported is its own affair, and differs from one machine to the next."""
    frame: types.FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not _recorded.__code__:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            return True
        frame = frame.f_back
    return False


_recorder = functools.cache(_Recorder)  # an audit hook can't be removed, so only a process that fills gets one


class _WithReads:
    """A result with a record. The engine takes it for a plain one."""

    reads: Reads

    def _replace(self, **changes: object) -> Any:
        changed = super()._replace(**changes)  # type: ignore[misc]
        changed.reads = self.reads
        return changed


class _Computed(_WithReads, Computed):
    pass


class _Portion(_WithReads, Portion):
    pass


def _recorded(kind: type[_Computed | _Portion], run: Callable[..., Any], *arguments: object) -> Any:
    with _recorder().recording() as reads:
        result = kind(*run(*arguments))
    result.reads = reads
    return result


class _Program(Program):
    def compute(self, *arguments: object) -> Any:
        return _recorded(_Computed, super().compute, *arguments)


class _Stream(Stream):
    def read(self, *arguments: object) -> Any:
        return _recorded(_Portion, super().read, *arguments)


def recorded(plan: Plan, total: Reads) -> Plan:
    """The same plan, whose passes add what they read to `total`. What fills a cache in it isn't counted."""
    streams = [_Stream(**_fields(stream)) for stream in plan.program.streams]
    program = _Program(**{**_fields(plan.program), "streams": streams})
    changed = dataclasses.replace(plan, program=program, root=_Collected(plan.root, total))
    if (with_tables := plan.with_tables) is None:
        return changed
    return dataclasses.replace(changed, with_tables=lambda tables: recorded(with_tables(tables), total))


class _Collected(SequentialNode):
    def __init__(self, root: SequentialNode, total: Reads) -> None:
        self.inputs, self.length, self.finite, self._total = [root], root.length, root.finite, total

    def bookmark(self, log: ResumeLog, seed: int, count: int) -> Bookmark:
        return self.inputs[0].bookmark(log, seed, count)

    def chunks(self, runner: Runner, seed: int, at: Bookmark) -> Chunks:
        return self.inputs[0].chunks(cast(Runner, _Collector(runner, self._total)), seed, at)


def _fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


class _Collector:
    """Stands for a pass's runner, and adds up the `reads` of the results that go through it."""

    def __init__(self, runner: Runner, total: Reads) -> None:
        vars(self).update(_runner=runner, _total=total)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._runner, name, value)

    def results(self, tasks: Iterator[Compute | None]) -> Iterator[Result | None]:
        return self._collected(self._runner.results(tasks))

    def portions(self, reads: Iterator[Read], ahead: int) -> Iterator[Result | None]:
        return self._collected(self._runner.portions(reads, ahead))

    def _collected(self, results: Generator[Result | None, None, None]) -> Iterator[Result | None]:
        with contextlib.closing(results):
            yield from map(self._collect, results)

    def _collect(self, result: Result | None) -> Result | None:
        if isinstance(result, _WithReads):
            self._total.add(result.reads)
        return result
