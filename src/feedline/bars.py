"""A progress bar that starts no thread and no process. tqdm is slow to import, so import this only to show one."""

import threading
from typing import Any

from tqdm.auto import tqdm


class PlainBar(tqdm):  # type: ignore[type-arg]
    """Without tqdm's thread, and without its lock between processes, which can start a process of its own."""

    monitor_interval = 0
    _lock: Any = threading.RLock()
