"""Batches that are already on JAX's devices. It needs the `jax` extra.

`special_cases.py` is apart from that. It has what any pipeline needs if its code uses JAX.
"""

from typing import TYPE_CHECKING

from feedline.errors import require
from feedline.frameworks import names_on_first_use

if TYPE_CHECKING:
    from feedline.jax.devices import prefetch

__all__ = ["prefetch"]

require("jax", "jax")

__getattr__ = names_on_first_use(__name__, {"prefetch": "devices"})


def __dir__() -> list[str]:
    return __all__
