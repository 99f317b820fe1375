"""Tells the user's own modules from installed ones, and finds which installed ones their code needs.

A module is the user's *own* if its `.py` file is neither Python's, nor feedline's, nor under `site-packages` or
`dist-packages`, nor put elsewhere by an installer. The script is the user's too, but is kept apart, since no worker may
import it. The distinction decides what a snapshot carries: all the state of an own module, and only the patches and
well-known settings of an installed one.
"""

import contextlib
import functools
import glob
import os
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from importlib.machinery import ModuleSpec
from typing import Any

_NOT_OWN = tuple(
    os.path.join(os.path.normcase(folder), "")
    for folder in (os.path.dirname(os.__file__), os.path.dirname(os.path.dirname(__file__)))
)
MAIN = ("__main__", "__mp_main__")
CODE = (types.FunctionType, type, types.BuiltinFunctionType)
_verdicts: dict[str, tuple[int, bool]] = {}  # by name: the id of a module, and whether it is the user's
_versions: dict[str, tuple[ModuleSpec | None, int]] = {}  # a reload gives a module a new spec


def namespace_of(module: object) -> dict[str, Any]:
    """Without waking a lazy module."""
    found: dict[str, Any] = (
        object.__getattribute__(module, "__dict__") if issubclass(type(module), types.ModuleType) else {}
    )
    return found


@functools.lru_cache(maxsize=1 << 14)
def is_own_path(path: str) -> bool:
    """Whether a file or folder is neither installed, nor Python's, nor ours."""
    path = os.path.join(os.path.normcase(path), "")
    if path.startswith(_NOT_OWN) or "site-packages" in path or "dist-packages" in path:
        return False
    folders = (os.path.join(os.path.normcase(os.path.abspath(entry)), "") for entry in map(str, sys.path))
    return not any(path.startswith(folder) and path[len(folder) :] in _installed_in(folder) for folder in folders)


@functools.lru_cache(maxsize=256)
def _installed_in(folder: str) -> frozenset[str]:
    """The source files that an installer has listed in a folder, as `pip install --target` does."""
    found: set[str] = set()
    for record in glob.glob(os.path.join(glob.escape(folder), "*.dist-info", "RECORD")):
        with contextlib.suppress(OSError), open(record, encoding="utf-8", errors="replace") as lines:
            files = (line.partition(",")[0] for line in lines)
            found.update(os.path.join(os.path.normcase(file), "") for file in files if file.endswith(".py"))
    return frozenset(found)


def is_own_file(file: object) -> bool:
    """Whether this is the absolute path of a source file of the user's."""
    return isinstance(file, str) and _is_own_source(file)


@functools.lru_cache(maxsize=1 << 14)
def _is_own_source(file: str) -> bool:
    return file.endswith(".py") and os.path.isabs(file) and is_own_path(file)


def _is_own(name: str, module: object) -> bool:
    return name not in MAIN and is_own_file(namespace_of(module).get("__file__"))


def is_users_module(name: object) -> bool:
    """Whether this names the script or one of the user's own modules."""
    return isinstance(name, str) and (name in MAIN or _is_own(name, sys.modules.get(name)))


def module_of(function: types.FunctionType) -> types.ModuleType | None:
    """The loaded module whose globals the function uses."""
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    return module if namespace_of(module) is function.__globals__ else None


def look_up(module_name: str, qualified_name: str) -> Any:
    """What stands under this name in a loaded module, or None."""
    found = sys.modules.get(module_name)
    for part in qualified_name.split("."):
        if part:
            found = getattr(found, part, None)
    return found


def has_own_name(obj: Any) -> bool:
    """Whether this is a class or a function that stands in its module under its own name."""
    if not issubclass(type(obj), CODE) or type(obj.__module__) is not str:
        return False
    return look_up(obj.__module__, obj.__qualname__) is obj


def own_modules() -> dict[str, types.ModuleType]:
    """The loaded modules that are neither the script, nor installed, nor Python's."""
    found = {}
    for name, module in sys.modules.copy().items():
        verdict = _verdicts.get(name)
        if verdict is None or verdict[0] != id(module):
            verdict = _verdicts[name] = id(module), _is_own(name, module)
        if verdict[1]:
            found[name] = module
    return found


def is_being_imported(name: str) -> bool:
    """Whether the module's code has begun to run and has not ended."""
    return bool(getattr(namespace_of(sys.modules.get(name)).get("__spec__"), "_initializing", False))


def is_importable(name: str, module: types.ModuleType) -> bool:
    """Whether a worker that imports this name gets this module, and doesn't run the user's program again."""
    spec = namespace_of(module).get("__spec__")
    if spec is None or is_being_imported(name):
        return False
    return bool(_origin(name, tuple(sys.path), os.getcwd()) == spec.origin)


@functools.lru_cache(maxsize=4096)
def _origin(name: str, search_path: tuple[str, ...], folder: str) -> str | None:
    """The file that importing this name would load now. The last two arguments only key the cache."""
    package = name.rpartition(".")[0]
    if package and _origin(package, search_path, folder) is None:
        return None
    spec = find_spec(name, namespace_of(sys.modules.get(package)).get("__path__", []) if package else None)
    return None if spec is None else spec.origin or "namespace"


def find_spec(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    """What the import system would find, without any `ImportWatcher` hearing of it."""
    finders = (finder for finder in sys.meta_path if not isinstance(finder, ImportWatcher))
    return next(
        filter(None, (finder.find_spec(name, path) for finder in finders if hasattr(finder, "find_spec"))), None
    )


def home_of(obj: Any) -> str | None:
    """The name of the module that must be imported for this object to exist."""
    kind = type(obj)
    if issubclass(kind, CODE):
        name = obj.__module__
    elif issubclass(kind, types.ModuleType):
        name = namespace_of(obj).get("__name__")
    else:
        name = kind.__module__
    return name if isinstance(name, str) else None


def reached(names: Iterable[str], own: dict[str, types.ModuleType]) -> set[str]:
    """These modules, and those that the user's modules among them refer to, however deeply."""
    pending, seen = [(name, True) for name in names], set[tuple[str, bool]]()
    for name, used in pending:  # a package that is only on the way to a module doesn't bring its other modules
        if (name, used) in seen:
            continue
        seen.add((name, used))
        namespace = namespace_of(sys.modules.get(name))
        is_bare_folder = "__path__" in namespace and not namespace.get("__file__")
        if name in own or is_bare_folder:
            homes = filter(None, set(map(home_of, list(namespace.values()))))
            pending += ((home, True) for home in homes if used or not home.startswith(f"{name}."))
            pending.append((name.rpartition(".")[0], False))
    return {name for name, _ in seen}


def version_of(name: str, module: types.ModuleType) -> int:
    """Goes up each time that the module is reloaded."""
    spec = namespace_of(module).get("__spec__")
    last, version = _versions.get(name, (spec, 0))
    _versions[name] = spec, version + (last is not spec)
    return _versions[name][1]


def installed(names: set[str], own: dict[str, types.ModuleType]) -> list[str]:
    """Those of the names that are loaded modules with a file, and not the user's."""
    return sorted(name for name in names - own.keys() - {*MAIN} if namespace_of(sys.modules.get(name)).get("__file__"))


class ImportWatcher:
    """First in `sys.meta_path`, it hears of each import, and can act as soon as the module has run.

    Args:
        hook_for: Is given a module's name before the import. It gives what to call afterwards, or None.
    """

    def __init__(self, hook_for: Callable[[str], Callable[[], None] | None]) -> None:
        self._hook_for = hook_for

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        hook = self._hook_for(name)
        spec = None if hook is None else find_spec(name, path)
        if hook is not None and spec is not None and spec.loader is not None:
            spec.loader = _ThenCall(spec.loader, hook)  # type: ignore[assignment]
        return spec


class _ThenCall:
    """A loader that puts the real one back in its place, runs it, and then calls a hook."""

    def __init__(self, loader: Any, hook: Callable[[], None]) -> None:
        self._loader, self._hook = loader, hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> Any:
        return self._loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._hook()
