"""Lends clean workers what can't be copied: descriptors, and objects that they then call from afar.

A `Lender` lives in the process that pickles a snapshot. If a snapshot holds something to lend, it listens on a local
socket (a named pipe on Windows), which takes only those who know a secret from the snapshot. Each thread of a worker
has a connection of its own, and a thread here that serves it. That thread owns the locks that the worker takes, and
gives them up when the connection ends, so a worker that dies can't make the others wait.
"""

import contextlib
import contextvars
import io
import itertools
import os
import pickle
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from feedline import linux
from feedline.errors import ShippingError
from feedline.ipc.channel import keep_from_forks
from feedline.ipc.interrupts import uninterrupted
from feedline.pickling.pickler import Pickler

if TYPE_CHECKING:  # few programs need it, and importing it gives the script a second name
    from multiprocessing.connection import Connection

T = TypeVar("T")

_BACKLOG = 1024

_current: contextvars.ContextVar["Lender | None"] = contextvars.ContextVar("lender", default=None)
_local = threading.local()  # in a worker, its `connections` are this thread's


class Loan(NamedTuple):
    """Travels in place of what was lent."""

    address: str
    secret: bytes
    number: int

    def call(self, method: str, *arguments: object) -> Any:
        """In a worker: call a method of what was lent. It gets the `Borrower` as its first argument."""
        with self._connection() as connection:
            connection.send((self.number, method, arguments))
            value, error = connection.recv()
        if error is not None:
            raise error
        return value

    def descriptor(self) -> int:
        """In a worker: a copy of the `Descriptor` that was lent, for the caller to close."""
        from multiprocessing.reduction import recv_handle

        if sys.platform == "win32":
            return int(self.call("duplicate_for", os.getpid()))
        self.call("prepare")
        with self._connection() as connection:
            connection.send(None)
            descriptor: int = recv_handle(connection)
        os.set_inheritable(descriptor, False)
        return descriptor

    @contextlib.contextmanager
    def _connection(self) -> Iterator["Connection"]:
        from multiprocessing.connection import Client

        if not self.address:
            raise ShippingError("this snapshot holds shared objects, but was taken outside of `Lender.lending`")
        idle = vars(_local).setdefault("connections", {})
        key = os.getpid(), self.address
        try:
            # It is out of the table while in use: a call that a signal breaks off would leave its answer to the next.
            connection = idle.pop(key, None) or Client(self.address, authkey=self.secret)
            keep_from_forks(connection)
            yield connection
        except (EOFError, ConnectionError, FileNotFoundError) as error:
            raise ShippingError("the process that shared this object with the worker has let go of it") from error
        idle[key] = connection


class Descriptor:
    """A descriptor to lend. It stays open as long as `owner` lives."""

    def __init__(self, descriptor: int, owner: object) -> None:
        self._descriptor, self._owner = descriptor, owner

    @classmethod
    def duplicate(cls, descriptor: int) -> "Descriptor":
        """For one that the user may close before the last worker has started."""
        from multiprocessing import reduction

        if sys.platform == "win32":
            copy, close = reduction.duplicate(descriptor), sys.modules["_winapi"].CloseHandle
        else:
            copy, close = os.dup(descriptor), os.close
        lent = cls(copy, None)
        weakref.finalize(lent, close, copy).atexit = False
        return lent

    def prepare(self, borrower: "Borrower") -> None:
        """Answer a worker's call: this is the descriptor that its next, empty request is for."""
        borrower.wanted = self._descriptor

    if sys.platform == "win32":

        def duplicate_for(self, borrower: "Borrower", pid: int) -> int:
            """Not by `send_handle`, whose copy may be neither read nor written."""
            import _winapi
            from multiprocessing import reduction

            process = _winapi.OpenProcess(_winapi.PROCESS_DUP_HANDLE, False, pid)
            try:
                return reduction.duplicate(self._descriptor, process)
            finally:
                _winapi.CloseHandle(process)


class Borrower:
    """One thread of one worker, as the lender sees it."""

    def __init__(self, connection: "Connection") -> None:
        self._connection = connection
        self.wanted = -1  # the descriptor that it will ask for next
        self.debts: set[Callable[[Borrower], None]] = set()  # called if it goes away

    def is_gone(self) -> bool:
        """While it waits for an answer it sends nothing, so only its end makes the connection readable."""
        try:
            return self._connection.poll()
        except OSError:
            return True

    def serve(self, secret: bytes, lent: dict[int, Any]) -> None:
        """Check the worker's secret, answer its calls until it goes, and then settle its debts."""
        from multiprocessing import AuthenticationError, connection, reduction

        with self._connection, contextlib.suppress(EOFError, OSError, AuthenticationError):
            try:
                connection.deliver_challenge(self._connection, secret)
                connection.answer_challenge(self._connection, secret)
                while True:
                    request = self._connection.recv()
                    if request is None:
                        reduction.send_handle(self._connection, self.wanted, 0)
                    else:
                        self._connection.send_bytes(self._answer(lent, *request))
            finally:
                for settle in self.debts:
                    settle(self)

    def _answer(self, lent: dict[int, Any], number: int, method: str, arguments: tuple[Any, ...]) -> bytes:
        """The pickle of a call's result and its error, one of which is None."""
        try:
            if number not in lent:
                raise ShippingError("this shared object belonged to an earlier pass")
            return pickle.dumps((getattr(lent[number], method)(self, *arguments), None))
        except Exception as error:
            file = io.BytesIO()
            Pickler(file, ()).dump((None, error))
            return file.getvalue()


class _Server:
    """Apart from the `Lender`, so that its threads don't keep that alive."""

    def __init__(self, lent: dict[int, Any]) -> None:
        from multiprocessing.connection import Listener

        # On Linux a name that begins with a zero is in no file system.
        name = f"\0feedline-{os.urandom(16).hex()}" if linux.AVAILABLE else None
        self._listener = Listener(name, backlog=_BACKLOG)
        self.address, self.secret = os.fsdecode(self._listener.address), os.urandom(32)
        keep_from_forks(self._listener)
        self._lent, self._process, self._closing = lent, os.getpid(), False
        _start(self._accept)

    def _accept(self) -> None:
        with self._listener:
            while not self._closing:
                try:
                    connection = self._listener.accept()
                except OSError:  # no descriptor is free. Closing tells the workers, who would wait otherwise.
                    return
                keep_from_forks(connection)
                _start(Borrower(connection).serve, self.secret, self._lent)

    def close(self) -> None:
        from multiprocessing.connection import Client

        self._lent.clear()
        if os.getpid() == self._process:
            self._closing = True
            with contextlib.suppress(OSError):
                Client(self.address).close()  # nothing else ends a wait in `accept` on every system


@uninterrupted()
def _start(function: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, name="feedline-lender", daemon=True).start()


class Lender:
    """Serves the workers of one loader until it is dropped. A loan ends two snapshots after it was last made.

    Args:
        remote: The workers are on other machines, so whatever would have to be lent is refused.
    """

    def __init__(self, remote: bool = False) -> None:
        self.remote = remote
        self._server: _Server | None = None
        self._numbers = itertools.count()
        self._lent: dict[int, Any] = {}
        # By the id of the user's object: that object and its number. Workers may still be busy with the last snapshot.
        self._loans: dict[int, tuple[object, int]] = {}
        self._last_loans: dict[int, tuple[object, int]] = {}
        self._remembered: dict[Hashable, Any] = {}

    @contextlib.contextmanager
    def lending(self) -> Iterator[None]:
        """Take one snapshot inside this."""
        for key in self._last_loans.keys() - self._loans.keys():
            self._lent.pop(self._last_loans[key][1], None)
        self._last_loans, self._loans = self._loans, {}
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)
            self._remembered.clear()

    def keep(self, obj: object) -> int:
        """Keep the object alive for this snapshot's workers, and give its number."""
        if self.remote:
            raise TypeError("it is shared between the processes of this machine, and a copy on another would not be")
        if id(obj) not in self._loans:
            self._loans[id(obj)] = self._last_loans.get(id(obj)) or (obj, next(self._numbers))
        return self._loans[id(obj)][1]

    def lend(self, obj: object, serve: Callable[[], object]) -> Loan:
        """As the function `lend`. The first loan starts the listener."""
        number = self.keep(obj)
        if self._server is None:
            self._server = _Server(self._lent)
            weakref.finalize(self, self._server.close).atexit = False
        if number not in self._lent:
            self._lent[number] = serve()
        return Loan(self._server.address, self._server.secret, number)

    def remember(self, key: Hashable, make: Callable[[], T]) -> T:
        """`make()`, which is called once for each key in a snapshot."""
        if key not in self._remembered:
            self._remembered[key] = make()
        value: T = self._remembered[key]
        return value


def current() -> Lender | None:
    """None in a walk that sends nothing to a worker."""
    return _current.get()


def keep(obj: object) -> None:
    """Keep alive something that workers reach without the lender's help."""
    if (lender := current()) is not None:
        lender.keep(obj)


def lend(obj: object, serve: Callable[[], object]) -> Loan:
    """Lend the user's object. `serve()` makes what takes the workers' calls for it."""
    lender = current()
    if lender is None:
        return Loan("", b"", 0)
    return lender.lend(obj, serve)
