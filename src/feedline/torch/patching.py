"""`install()`: puts every `torch.utils.data.DataLoader` on feedline's workers.

It changes torch's class in place, and only how that makes an iterator. So it reaches loaders that exist already, names
that were imported earlier, and the subclasses that libraries define. The loaders get no `state_dict`: frameworks would
find it, and resume otherwise than they do with torch's.
"""

import functools
import itertools
import os
from pathlib import Path
from typing import Any

from torch.utils import data

from feedline.arguments import whole_number
from feedline.errors import private
from feedline.torch.options import Options, worker_count

_RUNTIME = "_feedline_runtime"
_NUM_WORKERS = 5  # its place among the arguments

_originals: dict[str, Any] = {}
_options = Options()
_traces = itertools.count(1)


def install(*, max_errors: int = 0, progress: bool = False, trace: str | os.PathLike[str] | None = None) -> None:
    """From now on, every DataLoader of this process runs on feedline's workers, and takes `num_workers="auto"`.

    Args:
        max_errors: How many failing samples a pass of each loader may skip.
        progress: Shows a bar for each pass.
        trace: A file for the first loader's timeline. Later loaders, and other ranks, add their number to its name.
    """
    global _options, _traces
    _options, _traces = Options(whole_number("max_errors", max_errors), progress, trace), itertools.count(1)
    if _originals:
        return
    _originals.update({name: private(data.DataLoader, name, "torch") for name in ("__init__", "_get_iterator")})
    original = _originals["__init__"]

    @functools.wraps(original)
    def __init__(self: data.DataLoader[object], *arguments: Any, **keywords: Any) -> None:
        if "num_workers" in keywords:
            keywords["num_workers"] = worker_count(keywords["num_workers"])
        given = [worker_count(each) if place == _NUM_WORKERS else each for place, each in enumerate(arguments)]
        original(self, *given, **keywords)

    data.DataLoader.__init__ = __init__  # type: ignore[method-assign]
    data.DataLoader._get_iterator = _get_iterator  # type: ignore[method-assign,assignment]


def uninstall() -> None:
    """Give later passes back to torch. Persistent workers that are running stay feedline's."""
    while _originals:
        setattr(data.DataLoader, *_originals.popitem())


def _get_iterator(loader: data.DataLoader[object]) -> Any:
    # Only now, since under `feedline run` one of these modules may be what imports torch, and so calls `install`.
    from feedline.torch import stock
    from feedline.torch.iterator import LoaderIterator
    from feedline.torch.runtime import Runtime

    if stock.would_use_threads(loader):  # they share the user's objects and GPU, as no process could
        return _originals["_get_iterator"](loader)
    runtime = vars(loader).get(_RUNTIME)
    if runtime is None:
        trace = _options.trace and _numbered(Path(_options.trace), stock.rank_and_world()[0])
        runtime = vars(loader)[_RUNTIME] = Runtime(lambda _: _options._replace(trace=trace), saves=False)
    return LoaderIterator(loader, runtime)


def _numbered(path: Path, rank: int) -> Path:
    number = next(_traces)
    stem = path.stem + (f"-rank{rank}" if rank else "") + (f"-{number}" if number > 1 else "")
    return path.with_stem(stem)
