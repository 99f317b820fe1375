"""feedline for PyTorch.

Workers import this package too, and must not pay for importing torch. So its names load on first use, and the
modules that workers run (`collation`, `indexed`, `iterable`, `randomness`, `stand_ins`, `worker`) never import it.
"""

import importlib
from typing import TYPE_CHECKING, Any

from feedline.errors import require

if TYPE_CHECKING:
    from feedline.torch.accelerator import prepare
    from feedline.torch.devices import prefetch
    from feedline.torch.loader import DataLoader

__all__ = ["DataLoader", "prefetch", "prepare"]

_HOMES = {"DataLoader": "loader", "prefetch": "devices", "prepare": "accelerator"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require("torch", "torch")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
