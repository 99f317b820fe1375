"""Lets a worker do without torch until the user's code imports it.

torch's two dataset classes are empty, so a dataset of the script that derives from one gets a stand-in as its base.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from feedline.transport.modules import ImportWatcher
from feedline.transport.pickling import Reduced

_DATA = "torch.utils.data"
_T_co = TypeVar("_T_co", covariant=True)

_waiting: dict[str, Callable[[Any], None]] = {}


def with_torch(purpose: str, action: Callable[[Any], None]) -> None:
    """Call `action(torch.utils.data)` now, or as soon as that is imported. It replaces one of the same purpose."""
    if _DATA in sys.modules:
        return action(sys.modules[_DATA])
    if not _waiting:
        sys.meta_path.insert(0, ImportWatcher(lambda name: _stop_waiting if name == _DATA else None))
    _waiting[purpose] = action
    return None


def _stop_waiting() -> None:
    for purpose in list(_waiting):
        _waiting.pop(purpose)(sys.modules[_DATA])


class _Empty(Generic[_T_co]):
    """Has the layout of torch's class, so that Python lets that take its place as a base."""


class Dataset(_Empty[_T_co]):
    def __getitem__(self, index: Any) -> _T_co:
        raise NotImplementedError("a subclass of Dataset must define __getitem__")


class IterableDataset(Dataset[_T_co], Iterable[_T_co]):
    pass


def reduce_base(obj: Any) -> Reduced:
    """A rule for `pickling.RULES`."""
    data = sys.modules[_DATA]
    if obj is data.Dataset or obj is data.IterableDataset:
        return _base, (obj.__name__,)
    return NotImplemented


@functools.cache  # one answer for the life of the process, as the classes that derive from it are kept too
def _base(name: str) -> Any:
    if _DATA in sys.modules:
        return getattr(sys.modules[_DATA], name)
    with_torch("bases", _derive_from_torch)
    return globals()[name]


def _derive_from_torch(data: Any) -> None:
    """From now on, datasets that have a stand-in as their base pass torch's `isinstance` checks."""
    Dataset.__bases__ = (data.Dataset,)
    IterableDataset.__bases__ = (Dataset, data.IterableDataset)
