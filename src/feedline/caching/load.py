"""A cache's file as a source, with no need for the pipeline that filled it.

Nothing is checked against a key, and nothing can be computed again. So a row whose sample failed is an error here.
"""

import functools
import os
from pathlib import Path

from feedline.caching.disk import DiskCache
from feedline.caching.table import CacheTable, WithFailures
from feedline.data.failures import NOTHING, Failed, Failure
from feedline.errors import DataError
from feedline.ops.source import IndexedSource
from feedline.plan.pipeline import Pipeline


def load_cache(path: str | os.PathLike[str]) -> Pipeline:
    """The elements in a file that `.cache(folder)` wrote, in this release or an earlier one.

    Args:
        path: The file, or a folder that has only one.
    """
    file = _only_file(Path(path).expanduser().absolute())
    name = f"load({file.name!r})"
    # The file's id is all that a saved state needs in order to tell it from others, wherever it lies.
    return Pipeline(IndexedSource(name, file, functools.partial(_table, name), identity=f"load({DiskCache(file).id})"))


def _only_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    files = sorted([*path.glob("*.feedline"), *path.glob("*.incomplete")])
    if not files:
        raise FileNotFoundError(f"there is no cache file in {path}")
    if len(files) > 1:
        raise ValueError(f"{path} has {len(files)} cache files. Name one of them: {[file.name for file in files[:20]]}")
    return files[0]


def _table(name: str, file: Path) -> CacheTable:
    table: CacheTable = DiskCache(file)
    if table.missing_rows:
        failed_elements = {}
        for row, missing in table.missing_rows.items():
            error = DataError(f"{file} lacks element {row}, which failed. Run the pipeline that filled it to mend it.")
            failed_elements[row] = Failed(NOTHING, [Failure.of(error, name, row)] * missing.failure_count)
        table = WithFailures(table, failed_elements)
    return table
