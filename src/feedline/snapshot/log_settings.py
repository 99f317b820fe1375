"""Logging and warnings, as the user's process has set them up, for a worker to do likewise.

Handlers are not copied, since one that rotates a file, or opens it with mode "w", would destroy what others have
written. A handler is described by its `Output`, and the worker makes a plain one that appends to the same place, with
the same formatter and filters.

The `read_` functions run in the user's process, and `Writer` in a worker. `loguru_settings.py` does the same for
that library.
"""

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from feedline.introspection import modules

if TYPE_CHECKING:
    from feedline.snapshot.descriptions import Pickled

Pack = Callable[[object, str], "Pickled"]  # pickles a value that has this name, or raises
Load = Callable[["Pickled"], Any]


class Output(NamedTuple):
    """A standard stream, or a file that every process appends to."""

    stream: str | None
    path: str = ""
    encoding: str | None = None


def output_of(stream: Any) -> Output | None:
    """Where a stream leads, if a worker can write there too. A file is switched to appending."""
    for name in ("stderr", "stdout"):
        if stream is getattr(sys, name) or stream is getattr(sys, f"__{name}__"):
            return Output(name)
    path = getattr(stream, "name", None)
    if not isinstance(path, str) or not os.path.isfile(path):
        return None
    if sys.platform != "win32":
        import fcntl

        # If it was opened with mode "w", this process would write its next lines over those of the workers.
        with contextlib.suppress(OSError, ValueError):
            fcntl.fcntl(stream, fcntl.F_SETFL, fcntl.fcntl(stream, fcntl.F_GETFL) | os.O_APPEND)
    return Output(None, os.path.abspath(path), getattr(stream, "encoding", None))


# The standard library's logging


class _Handler(NamedTuple):
    level: int
    output: Output | None
    pickled: "Pickled | None"  # with an `output`, its formatter and filters; without, the whole handler


class _Logger(NamedTuple):
    level: int
    propagate: bool
    disabled: bool
    handlers: list[int]
    filters: "Pickled | None"


class Logging(NamedTuple):
    """The whole set-up of the `logging` module. Loggers name their handlers by id, as several may share one."""

    loggers: dict[str, _Logger]
    handlers: dict[int, _Handler | None]  # None for one that writes nothing
    level_names: dict[str, int]
    disabled_up_to: int
    captures_warnings: bool


def _loggers() -> dict[str, logging.Logger]:
    everything = {"": logging.root, **logging.root.manager.loggerDict}
    return {name: logger for name, logger in everything.items() if isinstance(logger, logging.Logger)}


def read_logging(pack: Pack) -> Logging:
    """Describe the root logger, and every other that is not at its defaults."""
    loggers, handlers = {}, {}
    for name, logger in _loggers().items():
        if name and not (logger.level or logger.handlers or logger.filters or logger.disabled) and logger.propagate:
            continue
        for handler in list(logger.handlers):
            if id(handler) not in handlers:
                handlers[id(handler)] = _read_handler(handler, pack)
        filters = _pack_if_possible(logger.filters, pack) if logger.filters else None
        numbers = list(map(id, logger.handlers))
        loggers[name] = _Logger(logger.level, logger.propagate, logger.disabled, numbers, filters)
    captures = getattr(warnings.showwarning, "__module__", None) == "logging"
    return Logging(loggers, handlers, logging.getLevelNamesMapping(), logging.root.manager.disable, captures)


def _pack_if_possible(value: object, pack: Pack) -> "Pickled | None":
    try:
        return pack(value, "logging")
    except Exception:
        return None


def _read_handler(handler: logging.Handler, pack: Pack) -> _Handler | None:
    kind = type(handler)
    if isinstance(handler, logging.NullHandler):
        return None
    output = None
    if isinstance(handler, logging.FileHandler):
        output_of(handler.stream)
        output = Output(None, handler.baseFilename, handler.encoding)
    elif isinstance(handler, logging.StreamHandler) and not modules.is_users_module(kind.__module__):
        if hasattr(handler.stream, "getvalue"):  # it collects text in the memory of this process
            return None
        output = output_of(handler.stream) or Output("stderr")
    elif not _feeds_a_thread(handler) and (pickled := _pack_if_possible(handler, pack)) is not None:
        return _Handler(handler.level, None, pickled)
    # What a worker can't do as the handler does, it shows on stderr.
    return _Handler(
        handler.level, output or Output("stderr"), _pack_if_possible((handler.formatter, handler.filters), pack)
    )


def _feeds_a_thread(handler: logging.Handler) -> bool:
    """As a `QueueHandler` does whose queue is not multiprocessing's."""
    return type(getattr(handler, "queue", None)).__module__ in ("queue", "_queue")


class _Deferred(logging.Handler):
    """Makes the real handler for the first record, as its formatter may be of a library that is slow to import."""

    def __init__(self, description: _Handler, load: Load) -> None:
        super().__init__(description.level)
        self._description, self._load = description, load
        self._real: logging.Handler | None = None

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if self._real is None:
                self._real = self._make()
            self._real.handle(record)
        except Exception:
            self.handleError(record)

    def _make(self) -> logging.Handler:
        _, output, pickled = self._description
        handler: logging.Handler
        if output is None:
            assert pickled is not None
            return cast(logging.Handler, self._load(pickled))
        if output.stream is not None:
            handler = logging.StreamHandler(getattr(sys, output.stream))
        else:  # only the user's process rotates the file, and this follows it
            from logging.handlers import WatchedFileHandler

            handler = WatchedFileHandler(output.path, encoding=output.encoding)
        if pickled is not None:
            handler.formatter, handler.filters = self._load(pickled)
        return handler

    def close(self) -> None:
        if self._real is not None and self._description.output is not None:
            self._real.close()
        self._real = None
        super().close()


class _DeferredFilters:
    """A logger's filters, which are unpickled for its first record."""

    def __init__(self, pickled: "Pickled", load: Load) -> None:
        self._pickled, self._load = pickled, load
        self._real: logging.Filterer | None = None

    def filter(self, record: logging.LogRecord) -> Any:
        if self._real is None:
            self._real = logging.Filterer()
            self._real.filters = self._load(self._pickled)
        return self._real.filter(record)


_Setup = tuple[int, bool, bool, list[logging.Handler], list[Any]]
_PLAIN: _Setup = logging.NOTSET, True, False, [], []


def _setup_of(logger: logging.Logger) -> _Setup:
    return logger.level, logger.propagate, logger.disabled, list(logger.handlers), list(logger.filters)


# Warnings


class Filter(NamedTuple):
    """An entry of `warnings.filters`."""

    action: str
    message: Any
    category: Any  # a library's class by its module and name, since a worker may never import it; or else a pickle
    module: Any
    line: int

    @property
    def library(self) -> str | None:
        """The installed module that defines its category, if one does."""
        return self.category[0] if type(self.category) is tuple else None


def read_filters(pack: Pack) -> list[Filter]:
    """Describe the warning filters. One whose category can't travel is left out, as no worker could raise it."""
    found = []
    for action, message, category, module, line in list(warnings.filters):
        name = getattr(category, "__module__", ""), getattr(category, "__qualname__", "")
        if modules.look_up(*name) is category and not modules.is_users_module(name[0]):
            found.append(Filter(action, message, name, module, line))
        elif (pickled := _pack_if_possible(category, pack)) is not None:
            found.append(Filter(action, message, pickled, module, line))
    return found


class Writer:
    """Sets up a worker's logging and warnings for one snapshot, and again after an import has added its own."""

    def __init__(self, state: Logging, filters: list[Filter], load: Load) -> None:
        self._state, self._filters, self._load = state, filters, load
        self._handlers: dict[int, logging.Handler] = {
            number: logging.NullHandler() if each is None else _Deferred(each, load)
            for number, each in state.handlers.items()
        }
        self._written: dict[str, _Setup] = {}
        self._written_filters: list[Any] = []
        self._spared: set[str] = set()  # the loggers that the user's code has changed in this worker
        self._spared_filters: list[Any] = []

    def begin(self) -> None:
        """Before the user's modules are imported, so that a `basicConfig` there doesn't empty the log file."""
        for name, level in self._state.level_names.items():
            if name not in logging.getLevelNamesMapping():
                logging.addLevelName(level, name)
        logging.captureWarnings(self._state.captures_warnings)
        logging.disable(self._state.disabled_up_to)
        self.write_loggers()

    def spare_changes(self) -> None:
        """Note what tasks have changed so far, which is then left as it is."""
        for name, logger in _loggers().items():
            if _setup_of(logger) != self._written.get(name, _PLAIN):
                self._spared.add(name)
        self._spared_filters = [each for each in warnings.filters if each not in self._written_filters]

    def write_loggers(self) -> None:
        """Set each logger up as it was described."""
        for name, described in self._state.loggers.items():
            # absl must be the first to ask for its logger, which is of a class of its own.
            if name in self._spared or (name == "absl" and "absl.logging" not in sys.modules):
                continue
            handlers = [self._handlers[number] for number in described.handlers]
            filters = [] if described.filters is None else [_DeferredFilters(described.filters, self._load)]
            self._written[name] = described.level, described.propagate, described.disabled, handlers, filters
            _set_up(name, self._written[name])
        logging.root.setLevel(logging.root.level)  # this clears every logger's memory of what is enabled

    def write_filters(self) -> None:
        """Replace the warning filters. One whose category is not imported yet is added by a later call."""
        found = []
        for each in self._filters:
            category = self._load(each.category) if each.library is None else modules.look_up(*each.category)
            if category is not None:
                found.append((each.action, each.message, category, each.module, each.line))
        self._written_filters = found
        warnings.resetwarnings()
        warnings.filters.extend([*self._spared_filters, *found])  # type: ignore[attr-defined]

    def close(self) -> None:
        """Put the loggers back to their defaults, and close the files."""
        for name in self._written:
            _set_up(name, _PLAIN)
        for handler in self._handlers.values():
            handler.close()


def _set_up(name: str, setup: _Setup) -> None:
    logger = logging.getLogger(name)
    logger.level, logger.propagate, logger.disabled, handlers, filters = setup
    logger.handlers, logger.filters = list(handlers), list(filters)
