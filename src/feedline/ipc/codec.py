"""Turns a value into a pickle and the arrays that were lifted out of it, and back.

An array's bytes never enter the pickle. It holds the array's shape and dtype and a placeholder, which pickle's protocol
5 fills with the next of the buffers that `decode` is given. So the array that arrives is a view of wherever its bytes
lie.

An exception gets special care, since an error that is lost on its way is worse than any other. It travels in several
forms, and the receiver uses the first that it can rebuild.
"""

import io
import pickle
from collections.abc import Container, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.errors import FeedlineError, ShippingError
from feedline.introspection.objects import attributes
from feedline.introspection.pickle_walk import Writable
from feedline.pickling.pickler import Pickler, Reduced

PLACEHOLDER = pickle.PickleBuffer(bytearray())  # stands in the pickle for the next lifted array


def stays_in_band(buffer: pickle.PickleBuffer) -> bool:
    """A pickler's `buffer_callback`: only the placeholder is left out of the pickle."""
    return buffer is not PLACEHOLDER


def dtype_code(dtype: np.dtype[Any]) -> Any:
    """A dtype in the form that pickles fastest."""
    return dtype.str if dtype.isbuiltin == 1 else dtype


class _Encoder(Pickler):
    def __init__(self, file: Writable, known: Container[int], arrays: list[NDArray[Any]] | None) -> None:
        super().__init__(file, known, stays_in_band)
        self.arrays = arrays
        self.last: Any = None
        self.as_it_is: BaseException | None = None

    def reducer_override(self, obj: Any) -> Reduced:
        kind = type(obj)
        if (kind is np.ndarray or kind is np.memmap) and self.arrays is not None and not obj.dtype.hasobject:
            self.arrays.append(obj)
            return np.ndarray, (obj.shape, dtype_code(obj.dtype), PLACEHOLDER)
        if issubclass(kind, BaseException) and obj is not self.as_it_is:
            return _rebuild_exception, (_exception_forms(obj, self.known), f"{kind.__qualname__}: {_text(obj)}")
        if issubclass(kind, io.TextIOWrapper):  # cloudpickle would put its contents in its place
            raise TypeError("cannot pickle an open file")
        self.last = obj
        return super().reducer_override(obj)


def encode(value: object, known: Container[int] = ()) -> tuple[memoryview, list[NDArray[Any]]]:
    """The pickle of a value, and its arrays in the order in which the pickle asks for them.

    Args:
        value: A task's items, its result or an error.
        known: The ids of the script's classes that the receiver has already, which then travel as tokens.

    Raises:
        ShippingError: Something in it can't be pickled. The message names that thing's type.
    """
    file = io.BytesIO()
    arrays: list[NDArray[Any]] = []
    encoder = _Encoder(file, known, arrays)
    try:
        encoder.dump(value)
    except Exception as error:
        raise ShippingError(f"it holds a {type(encoder.last).__qualname__} that can't be pickled ({error})") from error
    return file.getbuffer(), arrays


def decode(pickled: Any, arrays: Sequence[Any]) -> Any:
    """Undo `encode`, given the bytes of each array. Any failure is a `ShippingError`."""
    try:
        return pickle.loads(pickled, buffers=arrays)
    except BaseException as error:
        raise ShippingError(f"it can't be unpickled ({type(error).__name__}: {error})") from error


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<unprintable>"


def _exception_forms(error: BaseException, known: Container[int]) -> list[bytes]:
    """Pickles of an exception, from the whole of it down to its class and message."""

    def pickled(value: object) -> bytes | None:
        file = io.BytesIO()
        encoder = _Encoder(file, known, None)
        encoder.as_it_is = error
        try:
            encoder.dump(value)
        except Exception:
            return None
        return file.getvalue()

    kind = type(error)
    reduced: Any = _builtin_base(kind).__reduce__(error)
    state = {**attributes(error), **(reduced[2] if len(reduced) > 2 else {})}
    state = {name: value for name, value in state.items() if pickled(value)}
    forms: list[Any] = [
        (_new_exception, (kind, reduced[1]), state),
        (_new_exception, (kind, (_text(error),)), state),
        (_new_exception, (kind, (_text(error),)), {"__notes__": getattr(error, "__notes__", [])}),
    ]
    if kind.__reduce__ is not _builtin_base(kind).__reduce__:  # it says itself how it is to be made
        forms.insert(0, (_same, (error,), {}))
    return list(filter(None, map(pickled, forms)))


def _builtin_base(kind: type[BaseException]) -> Any:
    return next(base for base in kind.__mro__ if base.__module__ == "builtins")


def _same(error: BaseException) -> BaseException:
    return error


def _new_exception(kind: type[BaseException], arguments: tuple[Any, ...]) -> BaseException:
    """Not through the class's own `__init__`, which may want other arguments than it passed on."""
    base = _builtin_base(kind)
    error: BaseException = base.__new__(kind, *arguments)
    base.__init__(error, *arguments)
    return error


def _rebuild_exception(forms: list[bytes], text: str) -> BaseException:
    for form in forms:
        try:
            make, arguments, state = pickle.loads(form)
            error: BaseException = make(*arguments)
            error.__setstate__(state)
            str(error)
        except Exception:
            continue
        return error
    return FeedlineError(text)
