"""Generated data, kept in the system's temporary folder from run to run."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

FOLDER = Path(tempfile.gettempdir(), "feedline-benchmark-data")


def kept(name: str, write: Callable[[str], None]) -> str:
    """The path of the file or folder `name`. If it isn't there yet, `write` makes it at the path that it is given."""
    path = FOLDER / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_name(f"unfinished-{os.getpid()}-{path.name}")
        write(str(unfinished))
        unfinished.replace(path)
    return str(path)
