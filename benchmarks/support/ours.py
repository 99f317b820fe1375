"""feedline as a contender."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from benchmarks.harness import Contender

Describe = Callable[[ModuleType, Any], Any]


def feedline(pipeline: Describe, name: str = "feedline", frozen: bool = False) -> Contender:
    """A Loader with default settings over `pipeline(fl, data)`."""

    def build(data: Any, **options: Any) -> Any:
        import feedline as fl

        return fl.Loader(pipeline(fl, data), seed=0, frozen=frozen, **options)

    return Contender(name, build, role="feedline", imports=["feedline"], works_ahead=frozen)
