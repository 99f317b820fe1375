"""What any pipeline needs if its code uses JAX. `frameworks.py` says how the core comes to ask.

JAX has no generators. Its random state is a key, which the core can't reseed and so only watches.
"""

import sys
from types import ModuleType
from typing import Any

import numpy as np

from feedline.errors import private
from feedline.frameworks import Framework
from feedline.snapshot.settings import Setting

_LARGEST_KEY_ARRAY = 4096  # items; a larger array of unsigned integers is data
_OPTIONS = (
    "enable_x64 default_matmul_precision numpy_rank_promotion numpy_dtype_promotion default_prng_impl "
    "threefry_partitionable random_seed_offset debug_nans debug_infs disable_jit"
)


class SpecialCases(Framework):
    compilers = ("jax", "jaxlib")
    waits_by_polling = True  # for its compiler's thread, so that Ctrl-C gets through

    def settings(self) -> list[Setting]:
        return [Setting("jax", _read_options, _write_options)]

    def is_key(self, obj: Any) -> bool:
        """The older kind of key, and Flax's count of draws, are plain unsigned integers."""
        kind = type(obj)
        if kind.__name__ == "PRNGKeyArray":
            return _is_of_jax(kind)
        if kind.__name__ == "ArrayImpl" and _is_of_jax(kind):
            return bool(obj.dtype == np.uint32 and obj.size <= _LARGEST_KEY_ARRAY)
        return False

    def rank(self) -> tuple[int, int] | None:
        jax = self.module
        if hasattr(jax.distributed, "is_initialized"):
            is_up = jax.distributed.is_initialized()
        else:  # before JAX 0.5
            state = private(sys.modules.get("jax._src.distributed"), "global_state", "jax")
            is_up = private(state, "client", "jax") is not None
        return (jax.process_index(), jax.process_count()) if is_up else None


def _is_of_jax(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in ("jax", "jaxlib")


def _read_options(jax: ModuleType) -> dict[str, Any]:
    values = jax.config.values
    return {f"jax_{name}": values[f"jax_{name}"] for name in _OPTIONS.split() if f"jax_{name}" in values}


def _write_options(jax: ModuleType, values: dict[str, Any]) -> None:
    current = _read_options(jax)
    for name, value in values.items():
        if current[name] != value:
            jax.config.update(name, value)
