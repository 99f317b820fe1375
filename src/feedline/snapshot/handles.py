"""What can't be copied to a worker. Read-only things are opened again, and what processes share stays shared.

- Files and databases go to `open_files.py`.
- A thread's lock and a `threading.local` arrive fresh.
- Memory that is mapped or shared goes to `mappings.py`, the objects of `multiprocessing` to `sharing.py`, and tensors
  to their framework.

A reducer refuses by raising TypeError with the reason, which the caller puts into an error that names the object. No
library is imported for this: if it isn't loaded, no object can be of its types.
"""

import pickle
import threading
import types
import weakref
from typing import Any

import numpy as np

from feedline import frameworks
from feedline.introspection.objects import assign, attributes
from feedline.introspection.pickle_walk import Reducer
from feedline.pickling.pickler import Reduced
from feedline.randomness import is_generator
from feedline.randomness.search import generators_in
from feedline.snapshot import lending, mappings, open_files
from feedline.tensors import is_tensor

_FRESH = {
    type(threading.Lock()): threading.Lock,
    type(threading.RLock()): threading.RLock,
    threading.local: threading.local,
}

_reducers: weakref.WeakKeyDictionary[type, Reducer | None] = weakref.WeakKeyDictionary()


def reduce_handle(obj: object) -> Reduced:
    """How this object travels, or NotImplemented if a plain pickle will do."""
    reducer = _reducer_of(type(obj))
    return NotImplemented if reducer is None else reducer(obj)


def has_reducer(kind: type) -> bool:
    """Whether `reduce_handle` may have something to say about instances of this class."""
    return _reducer_of(kind) is not None


def _reducer_of(kind: type) -> Reducer | None:
    """Every object of a snapshot comes by here, so each class is looked into only once."""
    try:
        return _reducers[kind]
    except KeyError:
        reducer = _reducers[kind] = _reducer_for(kind)
        return reducer


def _reducer_for(kind: type) -> Reducer | None:
    if kind in _FRESH:
        return _reduce_fresh
    if (reducer := open_files.reducer_for(kind)) is not None:
        return reducer
    if issubclass(kind, type):
        return mappings.reduce_c_type
    if issubclass(kind, mappings.C_DATA):
        return mappings.reduce_c_data
    for framework in frameworks.imported():
        if (reducer := framework.handle_reducer(kind)) is not None:
            return reducer
    if _is_multiprocessing(kind):
        from feedline.snapshot import sharing

        return sharing.reduce_shared
    if kind.__module__ == "datasets.iterable_dataset" and kind.__name__ == "IterableDataset":
        return _reduce_streamed_dataset
    if kind.__module__ == "pydantic._internal._validate_call" and kind.__name__ == "ValidateCallWrapper":
        return _reduce_validated_call
    if isinstance(getattr(kind, "__setstate__", None), types.FunctionType) and kind.__dictoffset__:
        return _reduce_with_generators
    return None


def _reduce_fresh(obj: object) -> Reduced:
    return _FRESH[type(obj)], ()


def _reduce_with_generators(obj: object) -> Reduced:
    """For an object with a `__setstate__`. See `_set_state_but_generators`."""
    if not any(map(is_generator, vars(obj).values())):
        return NotImplemented
    reduced = obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    if len(reduced) != 5 or type(reduced[2]) is not dict:
        return NotImplemented
    return *reduced, _set_state_but_generators


def _set_state_but_generators(obj: Any, state: dict[str, Any]) -> None:
    """Its `__setstate__` may make new generators, which nobody would reseed. So those that were sent are put back."""
    sent = list(generators_in(state))
    obj.__setstate__(state)
    for path, generator in sent:
        assign(vars(obj), path, generator)


def _is_multiprocessing(kind: type) -> bool:
    return any(str(base.__module__).startswith("multiprocessing.") for base in kind.__mro__[:-1])


def _reduce_streamed_dataset(dataset: Any) -> Reduced:
    """A Hugging Face stream shares its epoch, for workers that outlast a pass. Ours are told it with each snapshot."""
    lender = lending.current()
    if lender is None or not lender.remote or not is_tensor(vars(dataset).get("_epoch")):
        return NotImplemented
    return object.__new__, (type(dataset),), {**vars(dataset), "_epoch": int(dataset._epoch)}


def _reduce_validated_call(wrapper: object) -> Reduced:
    """pydantic's needs its configuration and all of its module's globals only until it has made its validators."""
    state = attributes(wrapper)
    if not state.get("__pydantic_complete__"):
        return NotImplemented
    return object.__new__, (type(wrapper),), (None, {**state, "ns_resolver": None, "config_wrapper": None})


def is_shared(obj: object) -> bool:
    """Whether other processes see what is done to this object, so that a copy of it would not do."""
    kind = type(obj)
    if issubclass(kind, (np.ndarray, mappings.C_DATA)):
        try:
            mapping = mappings.mapping_of(obj)
        except TypeError:  # it is shared, though it can't be with a worker
            return True
        return mapping is not None and not mapping.is_file
    if not has_reducer(kind):
        return False
    if _is_multiprocessing(kind):
        from feedline.snapshot import sharing

        return issubclass(kind, sharing.SHARED_KINDS)
    return any(framework.is_shared(obj) for framework in frameworks.imported())
