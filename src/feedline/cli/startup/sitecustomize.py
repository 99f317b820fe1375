"""Python runs this at start-up in every process below `feedline run`, which puts this folder on PYTHONPATH.

It imports neither torch nor NumPy, since a script may set their variables before it imports them.
"""

import importlib.machinery
import importlib.util
import json
import os
import sys
from collections.abc import Callable


def _install() -> None:
    from feedline.torch.patching import install

    install(**json.loads(os.environ["FEEDLINE_RUN"]))


def _hook_for(name: str) -> Callable[[], None] | None:
    return _install if name == "torch" else None


def _run_the_one_that_this_hides() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if "FEEDLINE_RUN" in os.environ and importlib.util.find_spec("feedline"):  # another Python may be started too
    from feedline.introspection.modules import ImportWatcher

    sys.meta_path.insert(0, ImportWatcher(_hook_for))
_run_the_one_that_this_hides()
