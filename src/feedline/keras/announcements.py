"""Keras tells its callbacks which epoch `fit` is in, but not its input. This listens in, and tells the `Call`.

`fit`, `evaluate` and `predict` each make an iterator over their input, peek through it, and then announce their
beginning to a `CallbackList`. So a beginning belongs to the newest iterator of its thread that has not had one.
"""

import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from feedline.errors import private
from feedline.keras.calls import Call
from feedline.keras.tf_inputs import TfDataCall

AnyCall = Call | TfDataCall
CallRef = weakref.ref[AnyCall] | None  # weak, since a list of callbacks may outlive the dataset; None for other input


class _Waiting(threading.local):
    def __init__(self) -> None:
        self.calls: deque[CallRef] = deque(maxlen=8)  # a call that fails early never leaves
        self.is_validated: Callable[[int], bool] = lambda epoch: True  # by the `validation_freq` of the latest `fit`


@dataclass
class _Fit:
    training: CallRef
    first_epoch: int | None = None
    epoch: int = 0
    has_validated: bool = False


_waiting = _Waiting()
_fits: weakref.WeakKeyDictionary[Any, _Fit] = weakref.WeakKeyDictionary()  # by their lists of callbacks


def expect_beginning(call: AnyCall | None) -> None:
    """Keras has made an iterator, over one of our datasets or over other input."""
    _waiting.calls.append(None if call is None else weakref.ref(call))


def _alive(reference: CallRef) -> AnyCall | None:
    return None if reference is None else reference()


def _begin() -> CallRef:
    reference = _waiting.calls.pop() if _waiting.calls else None
    if call := _alive(reference):
        call.stop_peeking()
    return reference


def _train_begins(callbacks: Any) -> None:
    _fits[callbacks] = _Fit(_begin())


def _epoch_begins(callbacks: Any, epoch: int) -> None:
    if (fit := _fits.get(callbacks)) is None:
        return
    fit.epoch = epoch
    if fit.first_epoch is None:
        fit.first_epoch = epoch
    if training := _alive(fit.training):
        training.begin_epoch(epoch)


def _test_begins(callbacks: Any) -> None:
    fit = _fits.get(callbacks)
    if fit is not None and fit.has_validated:  # `fit` keeps the iterator that it validates with
        return
    validation = _alive(_begin())
    if fit is None:
        return
    fit.has_validated = True
    training = _alive(fit.training)
    if validation and fit.first_epoch and not (training and training.reader is validation.reader):
        validation.resume_validation(sum(map(_waiting.is_validated, range(fit.epoch))))


def _listen_to_validation_freq(model_class: Any, package: str) -> None:
    should_eval = private(model_class, "_should_eval", package)

    @functools.wraps(should_eval)
    def noting(model: Any, epoch: int, validation_freq: Any) -> Any:
        weak_model = weakref.proxy(model)
        _waiting.is_validated = lambda earlier: bool(should_eval(weak_model, earlier, validation_freq))
        return should_eval(model, epoch, validation_freq)

    model_class._should_eval = noting


def listen_to(keras: Any) -> None:
    """Wrap the methods of the `CallbackList` class of `keras` or `tf_keras`."""
    callback_list = keras.callbacks.CallbackList
    _listen_to_validation_freq(keras.Model, keras.__name__)

    def run_before(name: str, listener: Any) -> None:
        method = getattr(callback_list, name)

        @functools.wraps(method)
        def announce(callbacks: Any, *args: Any, **kwargs: Any) -> Any:
            listener(callbacks)
            return method(callbacks, *args, **kwargs)

        setattr(callback_list, name, announce)

    run_before("on_train_begin", _train_begins)
    run_before("on_train_end", lambda callbacks: _fits.pop(callbacks, None))
    run_before("on_test_begin", _test_begins)
    run_before("on_predict_begin", lambda callbacks: _begin())
    on_epoch_begin = callback_list.on_epoch_begin

    @functools.wraps(on_epoch_begin)
    def announce_epoch(callbacks: Any, epoch: int, *args: Any, **kwargs: Any) -> None:
        on_epoch_begin(callbacks, epoch, *args, **kwargs)
        _epoch_begins(callbacks, int(epoch))

    callback_list.on_epoch_begin = announce_epoch
