"""A proxy for something that can't travel: each process makes its own on first use.

Only the factory is pickled, with a token. A clean worker gets a new proxy with each snapshot, and finds by the token
what it made in an earlier pass. What was made is kept by process id, so a fork doesn't use its parent's.
"""

import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from feedline.arguments import function_name
from feedline.randomness import Generators, LateGenerators

T = TypeVar("T")

_lock = threading.RLock()
built_here: dict[bytes, dict[int, Any]] = {}  # in a worker, what was made outlives the proxies of one pass


def per_worker(factory: Callable[[], T]) -> T:
    """Stands for `factory()`, which each process calls once, when it first uses the result.

    Use it for a connection, a native handle or anything else that can't be pickled or shared.

    Args:
        factory: A function without arguments that makes the object.

    Returns:
        A proxy that passes on attributes, calls, indexing, iteration and `with`.
    """
    if not callable(factory):
        raise TypeError("per_worker takes a function that makes the object, as in fl.per_worker(lambda: connect())")
    return cast(T, PerWorker(factory))


class PerWorker:
    """The proxy. Its own attributes have a prefix, so that they hide none of the object's."""

    __slots__ = ("_feedline_by_process", "_feedline_factory", "_feedline_token")

    def __init__(self, factory: Callable[[], Any]) -> None:
        self._feedline_factory, self._feedline_token = factory, os.urandom(16)
        self._feedline_by_process: dict[int, Any] = {}

    def __getstate__(self) -> tuple[Any, bytes]:
        return self._feedline_factory, self._feedline_token

    def __setstate__(self, state: tuple[Any, bytes]) -> None:
        self._feedline_factory, self._feedline_token = state
        self._feedline_by_process = built_here.setdefault(state[1], {})

    def _feedline_value(self) -> Any:
        """This process's object, with its generators seeded for the current task."""
        values, process = self._feedline_by_process, os.getpid()
        if process not in values:
            # Which task makes it depends on the workers, so making it must not move that task's draws.
            generators = Generators([], opencv=False)
            with _lock, generators.borrowed():
                if process not in values:
                    generators.reseed(0)
                    value, code = self._feedline_factory(), getattr(self._feedline_factory, "__code__", None)
                    name = f"{function_name(self._feedline_factory)}:{code and code.co_firstlineno}"
                    values[process] = value, LateGenerators(name, value)
        value, late_generators = values[process]
        late_generators.catch_up()
        return value

    def __getattr__(self, name: str) -> Any:
        # Pickling and introspection probe for private names, which must not bring the object into being.
        if name.startswith("_feedline") or (name.startswith("_") and os.getpid() not in self._feedline_by_process):
            raise AttributeError(name)
        return getattr(self._feedline_value(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__slots__:
            object.__setattr__(self, name, value)
        else:
            setattr(self._feedline_value(), name, value)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._feedline_value()(*arguments, **keywords)

    def __getitem__(self, key: Any) -> Any:
        return self._feedline_value()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._feedline_value()[key] = value

    def __contains__(self, item: Any) -> bool:
        return item in self._feedline_value()

    def __len__(self) -> int:
        return len(self._feedline_value())

    def __bool__(self) -> bool:
        return bool(self._feedline_value())

    def __iter__(self) -> Iterator[Any]:
        return cast(Iterator[Any], iter(self._feedline_value()))

    def __next__(self) -> Any:
        return next(self._feedline_value())

    def __enter__(self) -> Any:
        return self._feedline_value().__enter__()

    def __exit__(self, *details: Any) -> Any:
        return self._feedline_value().__exit__(*details)
