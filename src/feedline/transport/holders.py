"""Finds what refers to an object, by asking the garbage collector. It takes tens of milliseconds."""

import gc
from typing import Any

_MANY = 10_000  # frozen objects; some releases of Python begin with a few


def holders_of(*objects: object) -> list[Any]:
    """Also among the objects that `gc.freeze` has hidden, as it has in many workers."""
    if gc.get_freeze_count() < _MANY:
        return gc.get_referrers(*objects)
    gc.unfreeze()
    try:
        return gc.get_referrers(*objects)
    finally:
        gc.freeze()
