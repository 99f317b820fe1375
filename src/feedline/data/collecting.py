"""Samples become a column as they are made, each copied before the next exists.

The user's code may fill one object again for every sample, so a list of references could show the last values in every
row. `collect` therefore takes each sample apart at once, and hands each leaf to a *sink*, which keeps a copy:

    `_SmallArrays`   as bytes, end to end in one buffer
    `_BatchRows`     straight in its row of the batch, while it is still in the CPU's cache
    `_Objects`       as a deep copy in a list

The first sample decides the sinks. A later leaf that doesn't suit its sink turns that one field into a list, and a
later sample of another structure turns the whole column into one. The collator then promotes them, or says how they
differ.

For cheap samples this loop is most of the cost of loading, and a call for each leaf would double it. So, as
`dataclasses` does for `__init__`, it is written out for the structure at hand and compiled once. For `(array, label)`:

    def loop(samples, constants):
        [kind0, names0, count0, dtype1, write1, append1, add1, append2] = constants
        for value0 in samples:
            if type(value0) is not kind0 or len(value0) != count0: return [value0]
            [value1, value2] = value0
            if type(value1) is ndarray and value1.dtype is dtype1 and value1.ndim == 1:
                try: append1(write1(value1))
                except NOT_CONTIGUOUS: add1(value1)
            else: add1(value1)
            append2(value2 if type(value2) in IMMUTABLE else copy_value(value2))
        return []

Nothing of the user's goes into that text: keys and dtypes are passed as constants.
"""

import functools
import io
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from feedline.data.columns import Column, Ragged, Struct, offsets_of
from feedline.data.copying import IMMUTABLE, copy_value
from feedline.data.memory import LARGE, Allocate, adopt
from feedline.data.structure import child, sample_fields
from feedline.tensors import as_array, as_tensor, dtype_name, is_plain_tensor

_SMALL = 4096  # bytes of an array, up to which two plain copies cost less than NumPy's assignment to a row
_MOST_VALUES = 128  # containers and leaves that the loop names. The rest of a larger sample is copied whole.


def collect(samples: Iterable[Any], capacity: int = 0, allocate: Allocate = np.empty) -> Column:
    """A column of copies of the samples.

    Args:
        samples: Each is copied before the next is asked for.
        capacity: If they are to be one batch without padding, how many there are at most.
        allocate: Gives the memory for the arrays of that batch.
    """
    remaining = iter(samples)
    for first in remaining:
        plan = _Plan(capacity, allocate)
        sink = plan.sink_for(first)
        loop = _loop_for(tuple(plan.steps))
        unlike = loop([first], plan.constants) or loop(remaining, plan.constants)
        if unlike:
            return [*sink.column(), *map(copy_value, itertools.chain(unlike, remaining))]
        return sink.column()
    return []


def has_large_leaves(sample: Any) -> bool:
    """Whether it holds an array or a tensor that is dear to copy twice."""
    names = sample_fields(sample)
    if names is None:
        return _bytes_of_array(sample) >= LARGE
    return any(has_large_leaves(child(sample, name)) for name in names)


def _bytes_of_array(leaf: Any) -> int:
    """0 for anything but an array or a tensor that is nothing more than its bytes."""
    if type(leaf) in (np.ndarray, np.memmap) and not leaf.dtype.hasobject:
        return int(leaf.nbytes)
    if is_plain_tensor(leaf) and not leaf.requires_grad:
        return int(math.prod(leaf.shape) * leaf.itemsize)
    return 0


class _Sink(Protocol):
    def column(self) -> Column:
        """What it has been given."""


# The loop's lines for each kind of value, where `n` is the value's number in the sample: its constants, and what it
# does. Every container is checked and unpacked before any leaf is kept, so that all sinks stay equally long.
_CONTAINERS = {
    "tuple": ("len(value{n}) != count{n}", "value{n}"),
    "dict": ("[*value{n}] != names{n}", "value{n}.values()"),
    "other": ("sample_fields(value{n}) != names{n}", "[child(value{n}, name) for name in names{n}]"),
}
_IF_SMALL = "if type(value{n}) is ndarray and value{n}.dtype is dtype{n} and %s:"
_WRITE = [
    "    try: append{n}(write{n}(value{n}))",
    "    except NOT_CONTIGUOUS: add{n}(value{n})",
    "else: add{n}(value{n})",
]
_LEAVES = {
    "object": ("append{n}", ["append{n}(value{n} if type(value{n}) in IMMUTABLE else copy_value(value{n}))"]),
    "vector": ("dtype{n}, write{n}, append{n}, add{n}", [_IF_SMALL % "value{n}.ndim == 1", *_WRITE]),
    "small": ("dtype{n}, shape{n}, write{n}, append{n}, add{n}", [_IF_SMALL % "value{n}.shape == shape{n}", *_WRITE]),
    "large": ("add{n}", ["add{n}(value{n})"]),
}

_Step = tuple[str, int, range]  # a value's kind, its number, and the numbers of its fields
_LEAF = range(0)


class _Plan:
    """Chooses the sinks for samples like the first, and notes what the loop must do to fill them."""

    def __init__(self, capacity: int, allocate: Allocate) -> None:
        self._capacity, self._allocate = capacity, allocate
        self._count = 1  # values that have a number
        self.steps: list[_Step] = []
        self.constants: list[Any] = []  # of each step in turn

    def sink_for(self, value: Any, n: int = 0) -> _Sink:
        kind = type(value)
        if kind in IMMUTABLE:
            return self._objects(n)
        if kind is np.ndarray and value.ndim and value.dtype.kind in "biuf" and value.nbytes <= _SMALL:
            return self._small_arrays(value, n)
        if kind is tuple:
            return self._fields("tuple", value, range(len(value)), n)
        if kind is dict:
            return self._fields("dict", value, list(value), n)
        if self._capacity and _bytes_of_array(value) > _SMALL:
            sink = _BatchRows(value, self._capacity, self._allocate)
            self.steps.append(("large", n, _LEAF))
            self.constants.append(sink.add)
            return sink
        if self._capacity and has_large_leaves(value):  # such as a dataclass with an image
            return self._fields("other", value, sample_fields(value) or (), n)
        return self._objects(n)

    def _objects(self, n: int) -> _Sink:
        sink = _Objects()
        self.steps.append(("object", n, _LEAF))
        self.constants.append(sink.copies.append)
        return sink

    def _small_arrays(self, first: NDArray[Any], n: int) -> _Sink:
        sink = _SmallArrays(first)
        if first.ndim == 1:
            self.steps.append(("vector", n, _LEAF))
            self.constants += first.dtype, sink.data.write, sink.sizes.append, sink.add
        else:
            self.steps.append(("small", n, _LEAF))
            self.constants += first.dtype, first.shape, sink.data.write, sink.sizes.append, sink.add
        return sink

    def _fields(self, kind: str, first: Any, names: Sequence[Any], n: int) -> _Sink:
        if not names or self._count + len(names) > _MOST_VALUES:
            return self._objects(n)
        numbers = range(self._count, self._count + len(names))
        self._count = numbers.stop
        self.steps.append((kind, n, numbers))
        self.constants += type(first), names, len(names)
        sinks = [self.sink_for(child(first, name), number) for name, number in zip(names, numbers)]
        return _Fields(sinks, None if kind == "tuple" else names, first if kind == "other" else None)


@functools.lru_cache(maxsize=256)
def _loop_for(steps: tuple[_Step, ...]) -> Callable[[Iterable[Any], list[Any]], list[Any]]:
    """The loop. It stops at a sample of another structure, and returns that in a list."""
    constants, unpacking, keeping = [], [], []
    for kind, n, numbers in steps:
        if kind in _LEAVES:
            names, lines = _LEAVES[kind]
            keeping += [line.format(n=n) for line in lines]
        else:
            names, (differs, values) = "kind{n}, names{n}, count{n}", _CONTAINERS[kind]
            unpacking.append(f"if type(value{n}) is not kind{n} or {differs.format(n=n)}: return [value0]")
            unpacking.append(f"[{', '.join(f'value{number}' for number in numbers)}] = {values.format(n=n)}")
        constants.append(names.format(n=n))
    text = [
        "def loop(samples, constants):",
        f"    [{', '.join(constants)}] = constants",
        "    for value0 in samples:",
        *(f"        {line}" for line in unpacking + keeping),
        "    return []",
    ]
    scope: dict[str, Any] = {"ndarray": np.ndarray, "IMMUTABLE": IMMUTABLE, "__name__": __name__}
    scope |= {"copy_value": copy_value, "sample_fields": sample_fields, "child": child}
    scope["NOT_CONTIGUOUS"] = ValueError, BufferError
    exec(compile("\n".join(text), f"{__file__} (loop)", "exec"), scope)
    loop: Callable[[Iterable[Any], list[Any]], list[Any]] = scope["loop"]
    return loop


class _Fields:
    def __init__(self, sinks: list[_Sink], keys: Sequence[Any] | None, template: object) -> None:
        self._sinks, self._keys, self._template = sinks, keys, template

    def column(self) -> Column:
        return Struct([sink.column() for sink in self._sinks], self._keys, self._template)


class _Objects:
    def __init__(self) -> None:
        self.copies: list[Any] = []

    def column(self) -> Column:
        return self.copies


class _SmallArrays:
    """Arrays of one dtype, which have one shape or one dimension."""

    def __init__(self, first: NDArray[Any]) -> None:
        self._dtype, self._shape = first.dtype, first.shape
        self.data = io.BytesIO()
        self.sizes: list[int] = []  # the bytes of each row
        self._misfits: dict[int, Any] = {}  # by row

    def add(self, leaf: Any) -> None:
        """For a leaf that failed the loop's quick test."""
        is_like = type(leaf) is np.ndarray and leaf.dtype == self._dtype  # an unpickled dtype is equal, but another
        if is_like and (leaf.shape == self._shape or leaf.ndim == len(self._shape) == 1):
            self.sizes.append(self.data.write(leaf.tobytes()))
        else:
            self._misfits[len(self.sizes)] = copy_value(leaf)
            self.sizes.append(0)

    def column(self) -> Column:
        data, sizes = self.data.getbuffer(), self.sizes
        if not self._misfits and sizes.count(sizes[0]) == len(sizes):
            return np.ndarray((len(sizes), *self._shape), self._dtype, data)
        ragged = Ragged(np.frombuffer(data, self._dtype), offsets_of(sizes) // self._dtype.itemsize)
        if not self._misfits:
            return ragged
        shape = self._shape if len(self._shape) > 1 else -1
        return [self._misfits[row] if row in self._misfits else flat.reshape(shape) for row, flat in enumerate(ragged)]


class _BatchRows:
    """Arrays or tensors of one dtype and shape."""

    def __init__(self, first: Any, capacity: int, allocate: Allocate) -> None:
        self._kind, self._layout, self._allocate = type(first), (first.shape, first.dtype), allocate
        self._tensor_dtype = dtype_name(first) if is_plain_tensor(first) else None
        self._batch = allocate((capacity, *first.shape), as_array(first).dtype if self._tensor_dtype else first.dtype)
        self._filled = 0
        self._misfits: list[Any] = []  # the first that is unlike, and all after it

    def add(self, leaf: Any) -> None:
        if self._misfits or type(leaf) is not self._kind or (leaf.shape, leaf.dtype) != self._layout:
            self._misfits.append(copy_value(leaf))
        else:
            self._batch[self._filled] = as_array(leaf) if self._tensor_dtype else leaf
            self._filled += 1

    def column(self) -> Column:
        batch = self._batch[: self._filled]
        if self._tensor_dtype:
            batch = as_tensor(batch, self._tensor_dtype)
        if self._misfits:
            return [*batch, *self._misfits]
        return adopt(self._allocate, batch)
