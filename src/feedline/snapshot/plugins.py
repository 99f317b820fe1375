"""Finds the modules that the script imports for their effect on others, as `hdf5plugin` teaches h5py its codecs.

Nothing in the pipeline names them. A worker imports each as soon as it has the large packages which that one builds
on, so it never imports a framework for a plug-in's sake.
"""

import ast
import collections
import functools
import sys
import types
from collections.abc import Container

from feedline import frameworks
from feedline.introspection import modules, origins

_FRAMEWORKS = frozenset({*frameworks.ADAPTERS, "transformers", "ray"})
_LARGE = 30  # loaded modules of a package
# Large packages that are plug-ins all the same, each with the package that it extends.
_KNOWN = {
    "hdf5plugin": "h5py",
    "rioxarray": "xarray",
    "cf_xarray": "xarray",
    "pint_pandas": "pandas",
    "ale_py": "gymnasium",
}
_NOT_PLUGINS = frozenset({"feedline", "numpy", *modules.MAIN, *sys.stdlib_module_names})


def find(
    own: dict[str, types.ModuleType], importable: Container[str], files: Container[str]
) -> dict[str, frozenset[str]]:
    """Each of them, with the packages that a worker must have imported first.

    Besides the script, one of the user's `own` modules counts as one if workers can't import it, or if it is among
    `files`, whose functions travel by value.
    """
    scripts = []
    main = modules.namespace_of(sys.modules.get("__main__"))
    if modules.is_own_path(main.get("__file__") or ""):  # or else it is a launcher
        scripts.append(main)
    for name, module in own.items():
        if name not in importable or module.__file__ in files:
            scripts.append(vars(module))
    values = [value for script in scripts for value in script.copy().values()]
    named = frozenset(filter(None, map(modules.home_of, values)))
    script_files = frozenset(filter(None, (script.get("__file__") for script in scripts)))
    return _find(script_files, named, len(sys.modules))


@functools.lru_cache(maxsize=16)
def _find(scripts: frozenset[str], named: frozenset[str], loaded: int) -> dict[str, frozenset[str]]:
    """`loaded`, the number of modules, only tells the cache when to look again."""
    imported, unused = set(named), set[str]()
    for found_imported, found_unused in map(_imports_in, scripts):
        imported |= found_imported
        unused |= found_unused
    own = modules.own_modules()
    imported = modules.reached(imported, own)
    packages: dict[str, list[str]] = collections.defaultdict(list)
    for name in sys.modules.copy():
        packages[name.partition(".")[0]].append(name)

    known = _KNOWN | {name: framework.package for framework in frameworks.imported() for name in framework.plugins}
    found = {name: frozenset({host}) for name, host in known.items() if name in sys.modules}
    for name in sorted(imported - found.keys()):
        package = name.partition(".")[0]
        if name not in sys.modules or package in _NOT_PLUGINS or package in _FRAMEWORKS:
            continue
        if name in own and not (name in unused and modules.is_importable(name, own[name])):
            continue
        if name in unused:
            found[name] = _builds_on(package, packages) & _FRAMEWORKS
        elif len(packages[package]) < _LARGE:
            found[name] = _builds_on(package, packages)
    return found


@functools.lru_cache(maxsize=256)
def _imports_in(file: str) -> tuple[frozenset[str], frozenset[str]]:
    """The modules that the file imports, and those that it neither renames nor uses."""
    text = origins.text_of(file)
    try:
        nodes = list(ast.walk(ast.parse(text or b"")))
    except (SyntaxError, ValueError):
        nodes = []
    used = {ast.unparse(node) for node in nodes if isinstance(node, (ast.Name, ast.Attribute))}
    imported, unused = set(), set()
    for node in nodes:
        if not isinstance(node, (ast.Import, ast.ImportFrom)):
            continue
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        for alias in node.names:
            imported.add(prefix + alias.name)
            if alias.asname is None and alias.name not in used:
                unused.add(prefix + alias.name)
    return frozenset(imported), frozenset(unused)


def _builds_on(package: str, packages: dict[str, list[str]]) -> frozenset[str]:
    """The large packages that this one refers to, itself or through small ones."""
    pending, large = [package], set()
    for each in pending:
        values = (
            value for name in packages[each] for value in modules.namespace_of(sys.modules.get(name)).copy().values()
        )
        for other in {home.partition(".")[0] for home in filter(None, map(modules.home_of, values))}:
            if other in _NOT_PLUGINS or other in pending or other not in packages:
                continue
            if other in _FRAMEWORKS or (len(packages[other]) >= _LARGE and not modules.is_users_module(other)):
                large.add(other)
            else:
                pending.append(other)
    return frozenset(large)
