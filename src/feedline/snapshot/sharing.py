"""Pickles the objects of `multiprocessing` so that a clean worker shares them with the user's process.

This is imported only once such an object is met. Arrays and tensors over their memory are for `mappings.py`.
"""

import mmap
import multiprocessing
import os
import sys
from collections.abc import Callable
from multiprocessing import connection, heap, managers, queues, sharedctypes, synchronize
from multiprocessing.shared_memory import SharedMemory
from typing import Any

from feedline.pickling.pickler import Call, Reduced
from feedline.snapshot import lending, synchronization
from feedline.snapshot.lending import Descriptor, Loan

_CONNECTIONS = (connection.Connection, getattr(connection, "PipeConnection", connection.Connection))
_ACQUIRER, _CONDITION = managers.AcquirerProxy, managers.ConditionProxy  # type: ignore[attr-defined]
_STARTED = managers.State.STARTED  # type: ignore[attr-defined]

_LOCKS = (synchronize.SemLock, synchronize.Condition, _ACQUIRER)
_QUEUES = (queues.Queue, queues.SimpleQueue)
_OTHERS = (
    synchronize.Event,
    synchronize.Barrier,
    sharedctypes.SynchronizedBase,
    heap.Arena,
    SharedMemory,
    managers.BaseProxy,
    managers.BaseManager,
)
SHARED_KINDS = (*_LOCKS, *_QUEUES, *_CONNECTIONS, *_OTHERS)


def reduce_shared(obj: Any) -> Reduced:
    """How an object of `multiprocessing` travels, or NotImplemented if it is of no kind that is shared."""
    kind = type(obj)
    if issubclass(kind, (synchronize.Condition, _CONDITION)):
        return _reduce_served(obj, synchronization.Condition, synchronization.ServedCondition)
    if issubclass(kind, _LOCKS):
        return _reduce_served(obj, synchronization.Lock, synchronization.ServedLock, _is_semaphore(obj))
    if issubclass(kind, synchronize.Event):
        return _reduce_served(obj, synchronization.Event, synchronization.ServedEvent)
    if issubclass(kind, _QUEUES):
        return _reduce_served(obj, synchronization.Queue, synchronization.ServedQueue)
    if issubclass(kind, sharedctypes.SynchronizedBase):
        context = Call(multiprocessing.get_context, "spawn")  # without one, it would fix the worker's start method
        return sharedctypes.synchronized, (obj.get_obj(), obj.get_lock(), context)
    if issubclass(kind, _CONNECTIONS):
        return _reduce_connection(obj)
    if issubclass(kind, heap.Arena):
        return _reduce_arena(obj)
    if issubclass(kind, SharedMemory):
        return _reduce_shared_memory(obj)
    if issubclass(kind, managers.BaseProxy):
        return _reduce_proxy(obj)
    if issubclass(kind, managers.BaseManager):
        lending.keep(obj)
        is_started = obj._state.value == _STARTED
        return _in_family(_manager, kind, obj.address, bytes(obj._authkey), obj._serializer, is_started)
    return NotImplemented


def _in_family(rebuild: Callable[..., object], *arguments: object) -> Reduced:
    """Unpickles as this call, in a worker that is to the user's other processes as a child of `multiprocessing` is."""
    key = bytes(multiprocessing.current_process().authkey) if lending.current() else b""
    return _second, (Call(_join_family, key), Call(rebuild, *arguments))


def _second(first: None, second: object) -> object:
    return second


def _join_family(key: bytes) -> None:
    multiprocessing.current_process().authkey = key  # nested proxies, and tensors on a queue, are fetched with it


def _is_semaphore(lock: object) -> bool:
    if isinstance(lock, managers.BaseProxy):
        return "Semaphore" in lock._token.typeid  # type: ignore[attr-defined]
    return isinstance(lock, synchronize.Semaphore)


def _reduce_served(obj: object, stand_in: type, served: type, *options: object) -> Reduced:
    """The real object stays here behind a `served`, and the worker gets a `stand_in` that calls it."""
    if not type(obj).__module__.startswith("multiprocessing."):
        raise TypeError("workers would get a stand-in, without what this subclass adds; hold the object in a class")
    return _in_family(stand_in, lending.lend(obj, lambda: served(obj, *options)))


def _reduce_connection(end: Any) -> Reduced:
    """An end of a pipe. The worker gets a copy of its descriptor."""
    loan = None if end.closed else lending.lend(end, lambda: Descriptor.duplicate(end.fileno()))
    return _in_family(_connection, type(end), loan, end.readable, end.writable)


def _connection(kind: Any, loan: Loan | None, readable: bool, writable: bool) -> Any:
    if loan is not None:
        return kind(loan.descriptor(), readable, writable)
    end, other_end = multiprocessing.Pipe()
    end.close()
    other_end.close()
    return end


def _reduce_arena(arena: Any) -> Reduced:
    """The memory of values and arrays."""
    if sys.platform == "win32":
        lending.keep(arena)
        return object.__new__, (heap.Arena,), (arena.size, arena.name)
    return _arena, (arena.size, lending.lend(arena, lambda: Descriptor(arena.fd, arena)))


def _arena(size: int, loan: Loan) -> heap.Arena:
    arena = heap.Arena(size, loan.descriptor())
    os.close(arena.fd)  # the mapping has a copy
    arena.fd = -1
    return arena


def _reduce_shared_memory(memory: Any) -> Reduced:
    """Not by its name: a worker that opened that would start a resource tracker, which removes it in the end."""
    if sys.platform == "win32":
        lending.keep(memory)
        return NotImplemented
    loan = None if memory.buf is None else lending.lend(memory, lambda: Descriptor.duplicate(memory._fd))
    rest = {name: value for name, value in vars(memory).items() if name not in ("_fd", "_mmap", "_buf")}
    return _shared_memory, (type(memory), loan, memory.size), rest


def _shared_memory(kind: Any, loan: Loan | None, size: int) -> Any:
    memory = object.__new__(kind)
    if loan is not None:
        memory._fd = loan.descriptor()
        memory._mmap = mmap.mmap(memory._fd, size)
        memory._buf = memoryview(memory._mmap)
    return memory


def _reduce_proxy(proxy: Any) -> Reduced:
    """The worker talks to the manager itself. It takes no reference there, which it would leak if it were killed."""
    lending.keep(proxy)
    rebuild, (kind, token, serializer, options) = proxy.__reduce__()
    options = {**options, "authkey": bytes(proxy._authkey), "incref": False}
    return _in_family(rebuild, kind, token, serializer, options)


def _manager(kind: Any, address: Any, key: bytes, serializer: str, is_started: bool) -> Any:
    """A client of the same manager, which can't shut it down."""
    manager = object.__new__(kind)
    managers.BaseManager.__init__(manager, address, key, serializer)
    if is_started:
        manager._state.value = _STARTED
    return manager
