"""Messages between two processes: a small tag, and a value whose large arrays lie in shared buffers.

A message is one frame of the channel, with three parts: its tag, where its value lies, and the numbers of the buffers
that the sender has finished reading. The value is a pickle and some arrays (`codec.py`), each of which goes one of
three ways:

- A small one is in the frame itself, and is copied on arrival.
- A large one that `allocate` made is in a shared buffer already, so nothing is copied.
- Any other large one is copied into a shared buffer.

A frame without a tag announces a new buffer. `buffers.py` says who owns a buffer when.
"""

import contextlib
import functools
import marshal
import math
import socket
import time
import weakref
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.ipc import codec
from feedline.ipc.buffers import SMALL, Incoming, Outgoing
from feedline.ipc.channel import Channel
from feedline.ipc.memory import Handle, SharedMemory, attach, private_copy, release, round_up

_MOST_INLINE = 48 * 1024  # more than this could fill the socket and keep the sender waiting
_MOST_LOOSE = 8  # more large arrays than this share one buffer
_BYTE = np.dtype(np.uint8)

Tag = tuple[Any, ...]  # of numbers, strings and tuples. Its first says what the others are.
Pickle = bytes | memoryview | NDArray[np.uint8]
Location = bytes | tuple[int, int, int]  # an array's bytes, or their buffer, offset and size


class Payload(NamedTuple):
    """A value that has arrived but is not yet unpickled."""

    pickled: Pickle
    arrays: list[NDArray[np.uint8]]

    def open(self) -> Any:
        """Unpickle it. The value's arrays are views of this payload's."""
        return codec.decode(self.pickled, self.arrays)

    @property
    def size(self) -> int:
        """Its bytes, which count against the prefetch."""
        return len(self.pickled) + sum(map(len, self.arrays))


class Message(NamedTuple):
    """What `Connection.messages` gives: a tag, with a value if it was sent by `send`, or a handle if by `share`."""

    tag: Tag
    payload: Payload | None
    handle: Handle | None  # of shared memory, which the receiver must release


class Connection:
    """One end of a socket between two processes, for the use of one thread.

    Both ends are alike: each writes into buffers of its own and lends them to the other.

    Args:
        endpoint: A connected socket. If it is non-blocking, no method ever waits.
    """

    def __init__(self, endpoint: socket.socket) -> None:
        self.channel = Channel(endpoint)
        # By a proxy, or a cycle would keep the buffers mapped until a collection.
        announce = functools.partial(Connection._announce, weakref.proxy(self))
        self.outgoing, self.incoming = Outgoing(announce), Incoming()
        self._prepared: dict[int, int] = {}  # buffers handed out by `allocate`, by their address
        self._blocking = endpoint.getblocking()

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """An array that the next `send` can pass on without a copy, and that is not to be used after that."""
        size = math.prod(shape) * dtype.itemsize
        if size < SMALL or dtype.hasobject:
            return np.empty(shape, dtype)
        number, view = self.outgoing.take(size)
        array: NDArray[Any] = np.ndarray(shape, dtype, view)
        self._prepared[array.ctypes.data] = number
        return array

    def share(self, tag: Tag, memory: SharedMemory) -> None:
        """Queue a message that hands over some shared memory."""
        self.channel.put(marshal.dumps((tag, None, ())), memory)

    def send(self, tag: Tag, value: object = None, known_classes: Container[int] = ()) -> None:
        """Queue a message for `flush`.

        Args:
            tag: What kind of message it is, and its small details.
            value: Anything that pickles. With None, the message has no payload.
            known_classes: The ids of the script's classes that the other end has already.
        """
        if value is None:
            return self.forward(tag, None, ())
        return self.forward(tag, *codec.encode(value, known_classes))

    def forward(self, tag: Tag, pickled: Pickle | None, arrays: Sequence[NDArray[Any]]) -> None:
        """Queue a message whose value, if it has one, is encoded already."""
        contents: Any = None
        if pickled is not None:
            small = len(pickled) < _MOST_INLINE
            place = bytes(pickled) if small else self._locate([np.frombuffer(pickled, np.uint8)])[0]
            contents = marshal.dumps((place, self._locate(arrays)))
            if len(contents) > _MOST_INLINE:
                number, view = self.outgoing.take(len(contents))
                view[: len(contents)] = contents
                contents = number, len(contents)
        while self._prepared:
            self.outgoing.give_back(self._prepared.popitem()[1])
        self.channel.put(marshal.dumps((tag, contents, self.incoming.returns())))

    def flush(self) -> None:
        """Send what is queued, or what a non-blocking socket takes. Raises EOFError if the peer has gone."""
        self.channel.flush()
        while self._blocking and self.channel.backed_up:  # the kernel had no room for a descriptor
            time.sleep(0.001)
            self.channel.flush()

    def _announce(self, number: int, memory: SharedMemory) -> None:
        self.channel.put(marshal.dumps((None, (number, memory.size), ())), memory)
        with contextlib.suppress(EOFError):  # the next flush says so, where it can't pass for a fault of the value
            self.flush()  # at once, so that its descriptor can be closed

    def _locate(self, arrays: Sequence[NDArray[Any]]) -> list[Location]:
        """Put each array where the other end can read it, and say where that is."""
        locations: list[Any] = [array.tobytes() if array.nbytes < SMALL else self._in_place(array) for array in arrays]
        loose = [index for index, location in enumerate(locations) if location is None]
        for group in [loose] if len(loose) > _MOST_LOOSE else [[index] for index in loose]:
            sizes = [round_up(arrays[index].nbytes) for index in group]
            number, view = self.outgoing.take(sum(sizes))
            offset = 0
            for index, size in zip(group, sizes):
                array = arrays[index]
                np.ndarray(array.shape, array.dtype, view, offset)[...] = array
                locations[index] = number, offset, array.nbytes
                offset += size
        return locations

    def _in_place(self, array: NDArray[Any]) -> Location | None:
        """Where the array lies, if that is the start of a buffer that `allocate` handed out."""
        if self._prepared and array.flags.c_contiguous:
            number = self._prepared.pop(array.ctypes.data, None)
            if number is not None:
                return number, 0, array.nbytes
        return None

    def messages(self) -> Iterator[Message]:
        """The messages that `channel.receive` has brought."""
        for frame, handle in self.channel.frames():
            tag, contents, returns = marshal.loads(frame)
            for number in returns:
                self.outgoing.give_back(number)
            if tag is not None:
                yield Message(tag, None if contents is None else self._payload(contents), handle)
                continue
            assert handle is not None
            try:
                self.incoming.add(contents[0], attach(handle, contents[1]))
            finally:
                release(handle)

    def _payload(self, contents: Any) -> Payload:
        """Undo `forward`. A tuple in place of bytes says in which buffer those lie."""
        if type(contents) is tuple:
            contents = self.incoming.borrow(contents[0])[: contents[1]]
        pickled, locations = marshal.loads(contents)
        if type(pickled) is tuple:
            pickled = self.incoming.borrow(pickled[0])[: pickled[2]]
        borrowed: dict[int, NDArray[np.uint8]] = {}
        arrays = []
        for location in locations:
            if type(location) is bytes:
                arrays.append(private_copy(location))
                continue
            number, offset, size = location
            if number not in borrowed:
                borrowed[number] = self.incoming.borrow(number)
            array = borrowed[number][offset : offset + size]
            arrays.append(private_copy(array.data) if self.incoming.crowded else array)
        return Payload(pickled, arrays)
