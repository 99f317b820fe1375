"""How the core asks: what do the frameworks that this process has imported need?

Any pipeline may use torch, TensorFlow, Keras or JAX, whichever loader runs it, and each of them needs some care: its
tensors or layers pickle badly, it draws random numbers in its own way, it has settings that workers must get. That
knowledge lives with the framework's adapter, in a module `special_cases`, as a subclass of `Framework`. The core knows
only the questions, which are the methods below, and puts them to each of `imported()`.

A framework's special cases are loaded when the core first finds that the program has imported it. So they work though
the program never imports the adapter, and cost nothing to one that doesn't use the framework. They import neither a
framework nor the engine, and an adapter's `__init__.py` loads its public names on first use.

The one thing that is asked for every sample, whether a leaf is a tensor, has plain functions in `tensors.py`.
"""

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol

from feedline.errors import require

if TYPE_CHECKING:
    from feedline.introspection.pickle_walk import Reduced, Reducer
    from feedline.randomness.diversions import Diversion
    from feedline.snapshot.settings import Setting

# Each framework's package, with its adapter's. A package that comes first is asked first.
ADAPTERS = {"torch": "torch", "jax": "jax", "tensorflow": "tensorflow", "keras": "keras", "tf_keras": "keras"}


class Storage(Protocol):
    """The memory of a tensor."""

    def data_ptr(self) -> int: ...

    def nbytes(self) -> int: ...


class FrameworkGenerator(Protocol):
    """A framework's random generator. Calling its class makes another."""

    def manual_seed(self, seed: int, /) -> object: ...

    def initial_seed(self) -> int: ...

    def get_state(self) -> Any: ...

    def set_state(self, state: object, /) -> object: ...


class Framework:
    """The questions, with the answers of a framework that needs nothing.

    Args:
        package: The name of the framework's package.
        module: That package, which has been imported.
    """

    plugins: Sequence[str] = ()  # packages that programs import only for what they add to this one
    compilers: Sequence[str] = ()  # its packages whose objects compile a function, and hold that as `__wrapped__`
    waits_by_polling = False  # it waits for its own threads in short spans, also when they are gone

    def __init__(self, package: str, module: ModuleType) -> None:
        self.package, self.module = package, module

    # Pickles and snapshots

    def reduce(self, obj: object) -> "Reduced":
        """How an object is pickled, to a worker and back. NotImplemented leaves it to the usual rules."""
        return NotImplemented

    def handle_reducer(self, kind: type) -> "Reducer | None":
        """For a class whose instances may be more than a copy can stand for: their reducer in `snapshot/handles.py`."""
        return None

    def is_shared(self, obj: object) -> bool:
        """Whether this is a tensor or a storage that other processes see too."""
        return False

    def storage_of(self, obj: object) -> Storage | None:
        """If this is a tensor that NumPy's arrays can view: all of its memory."""
        return None

    def settings(self) -> "list[Setting]":
        """What a clean worker is to take over from the user's process."""
        return []

    # Random numbers

    def global_generator(self) -> FrameworkGenerator | None:
        """The one that its random functions draw from by default."""
        return None

    def is_generator(self, obj: object) -> bool:
        """Whether this is a `FrameworkGenerator`."""
        return False

    def is_key(self, obj: object) -> bool:
        """Whether this may be a random key: state that is a value, and so can't be reseeded."""
        return False

    def diversions(self) -> "list[Diversion]":
        """For state that is in no generator: the functions through which every draw goes."""
        return []

    # Batches and caches

    def stack(self, column: Sequence[Any], path: str, pad: object) -> Any | None:
        """If some of these values are its tensors: all of them in one. `data.stacking.stack` has the arguments."""
        return None

    def key_parts(self, value: object) -> list[Any] | None:
        """What stands for a value in a cache's key, where its pickle would differ from run to run."""
        return None

    # The process

    def after_fork(self) -> None:
        """Called in each forked worker, before anything of the user's."""

    def rank(self) -> tuple[int, int] | None:
        """This process's number and the number of processes, if the framework has joined a distributed job."""
        return None

    def ranks_on_this_machine(self) -> int:
        """An estimate, for a job that has one process for each GPU. It is 0 if the framework can't tell."""
        return 0


_awaited = set(ADAPTERS)
_loaded: dict[str, Framework] = {}
_in_order: tuple[Framework, ...] = ()


def imported() -> tuple[Framework, ...]:
    """Those that this process has imported to their end. It is the same tuple until there is one more."""
    if not sys.modules.keys().isdisjoint(_awaited):
        for package in ADAPTERS:
            if not getattr(getattr(sys.modules.get(package), "__spec__", None), "_initializing", False):
                load(package)
    return _in_order


def load(package: str) -> Framework | None:
    """Count a package among the `imported`, if it is there. A hook at the end of its import needs this."""
    global _awaited, _in_order
    module = sys.modules.get(package)
    # What has no version is not the framework, but a folder or a module of the user's with its name.
    if package in _awaited and hasattr(module, "__version__"):
        special_cases = importlib.import_module(f"feedline.{ADAPTERS[package]}.special_cases")
        _loaded.setdefault(package, special_cases.SpecialCases(package, module))
        # Another thread may load one meanwhile. A lock could be held for ever in a fork, so this goes round again.
        while len(_in_order) < len(_loaded) or not _awaited.isdisjoint(list(_loaded)):
            _in_order = tuple(_loaded[name] for name in ADAPTERS if name in _loaded)
            _awaited = ADAPTERS.keys() - set(_loaded)
    return _loaded.get(package)


def storage_of(obj: object) -> Storage | None:
    """What the framework that knows this object says, if one does."""
    for framework in imported():
        if (storage := framework.storage_of(obj)) is not None:
            return storage
    return None


def names_on_first_use(adapter: str, homes: Mapping[str, str], needs: str | None = None) -> Callable[[str], Any]:
    """The `__getattr__` of an adapter's package, which imports each public name when it is first asked for.

    Args:
        adapter: The package's name.
        homes: For each name, the module in the package that defines it.
        needs: A framework that the names can't do without. It is also the name of the extra that installs it.
    """

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {adapter!r} has no attribute {name!r}")
        if needs is not None:
            require(needs, needs)
        return getattr(importlib.import_module(f"{adapter}.{homes[name]}"), name)

    return find
