"""The iterators of `ImageDataGenerator`, which Keras calls flows, on their own or anywhere inside a dataset.

A flow keeps three things that copies of it in several workers would each get wrong: an order that it draws on first
use, a count of batches from which a seeded one seeds its augmentations, and a cursor for `next`. While feedline reads a
batch, those three attributes follow from the batch's place in the epoch. At any other time they are the flow's own.
"""

import contextlib
import copy
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from feedline.errors import ShippingError, UsageError, private
from feedline.introspection.pickle_walk import Reduced
from feedline.order.seeds import derive
from feedline.pickling import pickler

_MODULES = {"keras": "keras.src.legacy.preprocessing.image", "tf_keras": "tf_keras.src.preprocessing.image"}
_IS_COPY = "_feedline_is_copy"
_MADE_AT = "_feedline_made_at"  # the place, for a flow that a dataset's `__getitem__` has made
_SEEDS = 1 << 31  # NumPy's global generator takes 32 bits, and a flow counts on from the seed that we give it


@dataclass
class _Place:
    """The batch that is being read."""

    pass_seed: int
    index: int
    in_worker: bool
    counts: dict[int, int] = field(default_factory=dict)  # each flow's `total_batches_seen`, by its id
    advanced: set[int] = field(default_factory=set)  # the ids of the flows whose `next` has been called


_place: ContextVar[_Place | None] = ContextVar("place", default=None)
_lock = threading.RLock()


def placer() -> Callable[[int, int], AbstractContextManager[None]]:
    """For one pass. What it gives is entered around each read, and lets any flow know which batch is wanted."""
    return functools.partial(_placed, os.getpid())


@contextlib.contextmanager
def _placed(owner: int, pass_seed: int, index: int) -> Iterator[None]:
    _divert_attributes()
    token = _place.set(_Place(pass_seed, index, in_worker=os.getpid() != owner))
    try:
        yield
    finally:
        _place.reset(token)


def _place_of(flow: Any) -> _Place | None:
    """None also for a flow that was made for this one batch, since no other worker has a copy of it."""
    place = _place.get()
    return None if vars(flow).get(_MADE_AT) is place else place


def _expect_to_be_common(flow: Any, place: _Place) -> None:
    if place.in_worker and _MADE_AT in vars(flow):
        raise UsageError(
            f"__getitem__ made a {type(flow).__name__} and kept it, so each worker has its own, and they would repeat "
            "each other's images. Make it in __init__."
        )


class _Diverted:
    """An attribute of a flow that has another value while feedline reads a batch."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, flow: Any, owner: type | None = None) -> Any:
        if flow is None:
            return self
        if (place := _place_of(flow)) is not None:
            return self.value_at(flow, place)
        if _IS_COPY in vars(flow):
            raise ShippingError(
                f"each worker's copy of this {type(flow).__name__} would repeat the others' images. "
                "Pass it, or the PyDataset that holds it, to feedline.keras.dataset."
            )
        if self._name not in vars(flow):
            raise AttributeError(self._name)
        return vars(flow)[self._name]

    def __set__(self, flow: Any, value: Any) -> None:
        if self._name not in vars(flow) and _IS_COPY not in vars(flow) and (place := _place.get()) is not None:
            vars(flow)[_MADE_AT] = place
        vars(flow)[self._name] = value

    def __delete__(self, flow: Any) -> None:
        del vars(flow)[self._name]

    def value_at(self, flow: Any, place: _Place) -> Any:
        raise NotImplementedError


class _Order(_Diverted):
    def value_at(self, flow: Any, place: _Place) -> Any:
        if flow.shuffle:
            _expect_to_be_common(flow, place)
        with _lock:
            if vars(flow)["index_array"] is None:
                # A worker finds it undrawn only if it made the flow itself, as by an import. All must draw alike.
                _draw_order(flow, 0 if flow.seed is None and place.in_worker else flow.seed)
            return vars(flow)["index_array"]


class _Count(_Diverted):
    def value_at(self, flow: Any, place: _Place) -> int:
        """Flows with one seed, as of images and their masks, get one count, and so stay aligned."""
        seed = flow.seed or 0
        return place.counts.get(id(flow), (seed + derive(place.pass_seed, "flow", place.index)) % _SEEDS - seed)

    def __set__(self, flow: Any, value: int) -> None:
        if "total_batches_seen" in vars(flow) and (place := _place_of(flow)) is not None:
            place.counts[id(flow)] = value
        else:
            super().__set__(flow, value)


class _Cursor(_Diverted):
    def value_at(self, flow: Any, place: _Place) -> Iterator[Any]:
        """`next(flow)` gives the batch with the index that is being read, from a new order in each lap."""
        _expect_to_be_common(flow, place)
        if id(flow) in place.advanced:
            raise UsageError(
                f"__getitem__ called next() twice on one {type(flow).__name__}, but workers can't share its cursor. "
                "Index it, as in flow[2 * index] and flow[2 * index + 1]."
            )
        place.advanced.add(id(flow))
        lap, batch = divmod(place.index, len(flow))
        identity = flow.seed
        if identity is None:
            identity = xxhash.xxh32_intdigest(np.asarray(flow.index_array).tobytes())
        shuffled = copy.copy(flow)
        _draw_order(shuffled, derive(place.pass_seed, "flow order", int(identity), lap) % _SEEDS)
        if flow.seed is not None:
            np.random.seed(flow.seed + flow.total_batches_seen)
        return iter([shuffled.index_array[batch * flow.batch_size : (batch + 1) * flow.batch_size]])


def _draw_order(flow: Any, seed: int | None) -> None:
    """By the flow's own method, which draws from NumPy's global generator. With a seed, that is left as it was."""
    draw = private(flow, "_set_index_array", _package_of(flow) or "keras")
    with _lock:
        state = np.random.get_state()
        if seed is not None:
            np.random.seed(seed)
        draw()
        if seed is not None:
            np.random.set_state(state)


def _loaded_classes() -> dict[str, type]:
    """If Keras moves them, a flow can't be sent to a worker, and the error says so."""
    found = {package: getattr(sys.modules.get(name), "Iterator", None) for package, name in _MODULES.items()}
    return {package: base for package, base in found.items() if base is not None}


def _package_of(obj: Any) -> str | None:
    for package, base in _loaded_classes().items():
        if isinstance(obj, base):
            return package
    return None


def _divert_attributes() -> None:
    for base in _loaded_classes().values():
        if "index_generator" not in vars(base):
            for kind, name in ((_Order, "index_array"), (_Count, "total_batches_seen"), (_Cursor, "index_generator")):
                setattr(base, name, kind(name))


def _blank_copy(kind: type) -> Any:
    _divert_attributes()
    flow: Any = object.__new__(kind)
    vars(flow).update({_IS_COPY: True, "lock": threading.Lock()})
    return flow


def _reduce_flow(obj: Any) -> Reduced:
    if not hasattr(type(obj), "_flow_index") or (package := _package_of(obj)) is None:
        return NotImplemented
    private(obj, "total_batches_seen", package)
    if private(obj, "index_array", package) is None:
        _draw_order(obj, obj.seed)
    state = {name: value for name, value in vars(obj).items() if name not in ("lock", "index_generator", _MADE_AT)}
    return _blank_copy, (type(obj),), state


pickler.RULES.append(_reduce_flow)
