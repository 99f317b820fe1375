"""What a worker is told about state that didn't reach it.

Most of a program's state is never used by a worker, so a value that can't travel must not stop the pass. Nor may the
worker go on with the stale value of its own import. It gets a `Missing`, and the error comes only with a use.
"""

import re
from typing import Any, NoReturn

from feedline.errors import ShippingError
from feedline.introspection.pickle_walk import Discard, Reduced
from feedline.pickling.pickler import Call, Pickler
from feedline.snapshot import handles

_OPERATIONS = (
    "call bool len iter next contains getitem setitem delitem setattr enter exit get eq ne lt le gt ge hash str "
    "format int float index fspath add radd sub rsub mul rmul truediv rtruediv matmul rmatmul neg"
)
_SOUNDS_LIKE_SETUP = re.compile(
    r"NoneType|regist|initiali[sz]|configur|plug-?in|unknown|unsupported|cannot identify|not (been )?(set|parsed)\b"
    r"|before (calling|using)|call \S+ first|can't open directory",
    re.IGNORECASE,
)


class Missing:
    """Stands in a worker for a value that the program changed and that can't travel. Any use of it raises.

    Args:
        name: Where it stands, as the user would write that.
        reason: Why the value can't travel.
    """

    __slots__ = ("_message",)

    def __init__(self, name: str, reason: str) -> None:
        message = (
            f"`{name}` was set or changed after its module was imported, and can't be sent to a worker process: "
            f"{reason}. Wrap it in fl.per_worker(lambda: ...), set it in each worker with fl.Loader(setup=fn), "
            "or keep the work in this process with workers=fl.Threads(n) or workers=0."
        )
        object.__setattr__(self, "_message", message)

    def __getattribute__(self, name: str) -> NoReturn:
        _refuse(self)


def _refuse(missing: Missing, *_: object, **__: object) -> NoReturn:
    raise ShippingError(object.__getattribute__(missing, "_message"))


for _operation in _OPERATIONS.split():
    setattr(Missing, f"__{_operation}__", _refuse)


class _Trial(Pickler):
    """Pickles only to see whether that works."""

    def reducer_override(self, obj: object) -> Reduced:
        reduced = handles.reduce_handle(obj)
        return super().reducer_override(obj) if reduced is NotImplemented else reduced


def obstacle_in(value: object) -> str | None:
    """Why it can't be pickled, if it can't."""
    try:
        _Trial(Discard(), ()).dump(value)
    except Exception as error:
        return f"it is a {type(value).__qualname__} ({error})"
    return None


def or_missing(value: object, name: str) -> Any:
    """The value if it can be pickled, and otherwise what unpickles as a `Missing`."""
    reason = obstacle_in(value)
    return value if reason is None else Call(Missing, name, reason)


def explain(error: BaseException) -> str:
    """A remark on an error in a clean worker, if it is of the kind that a lack of some set-up gives."""
    if isinstance(error, ShippingError):
        return ""
    texts = [argument for argument in error.args if isinstance(argument, str)]
    if isinstance(error, (KeyError, AttributeError, NameError)) or any(map(_SOUNDS_LIKE_SETUP.search, texts)):
        return (
            "\nIf this works with workers=0, the worker process lacks something that your script set up in an "
            "installed library. Repeat that in fl.Loader(setup=fn). `feedline check` lists what differs. Of the "
            "script's functions and variables, a worker has only those that the code names, so keep any that are "
            "looked up by a string in a module."
        )
    return ""
