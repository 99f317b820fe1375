"""`Workers`: the options of a loader whose workers run on a Ray cluster."""

import importlib.util
import json
import numbers
import os
import sys
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from feedline.arguments import whole_number
from feedline.errors import UsageError, require
from feedline.ray.client import find_cluster
from feedline.ray.pool import RayPool
from feedline.workers.pool import WorkerPool


@dataclass(frozen=True)
class Workers:
    """Up to `count` worker processes on a Ray cluster.

    Args:
        count: How many workers. If there is room for fewer, a pass runs on those, and the others join as room appears.
        address: As for `ray.init`. By default the cluster that this program has joined, then `RAY_ADDRESS`, then a new
            local one.
        cpus: What each worker reserves. Use a fraction for work that mostly waits. With `resources` it may be 0.
        resources: Custom resources that each worker reserves, which is how to choose its nodes.
        runtime_env: As for `ray.init`, and added to that of the job that this program has joined. Workers have their
            node's environment variables and not this program's, so pass some with `{"env_vars": {...}}`.
        wait: The seconds for which a pass waits while the cluster has room for no worker at all. Raise it for an
            autoscaler that starts from nothing.
    """

    count: int
    _: KW_ONLY
    address: str | None = None
    cpus: float = 1
    resources: Mapping[str, float] = field(default_factory=dict)
    runtime_env: Mapping[str, Any] = field(default_factory=dict, repr=False)  # it may hold secrets
    wait: float = 60

    def __post_init__(self) -> None:
        whole_number("the number of workers", self.count, least=1)
        if not isinstance(self.address, str | None):
            raise TypeError(f'address must be a string such as "auto" or "10.0.0.1:6379", not {self.address!r}')
        if not isinstance(self.resources, Mapping):
            raise TypeError(f'resources must be a mapping such as {{"loader": 1}}, not {self.resources!r}')
        self._check_runtime_env()
        for name, value in [("wait", self.wait), *self._reservation().items()]:
            if not (isinstance(value, numbers.Real) and float(value) > 0):
                raise ValueError(f"{name.replace('CPU', 'cpus')} must be a positive number, not {value!r}")
        if importlib.util.find_spec("ray") is None:  # only the broker imports it
            require("ray", "ray")

    def _check_runtime_env(self) -> None:
        remedy = 'runtime_env must be a mapping of plain data, such as {"env_vars": {"NAME": "value"}}'
        if not isinstance(self.runtime_env, Mapping):
            raise TypeError(f"{remedy}, not a {type(self.runtime_env).__name__}")
        try:
            json.dumps(dict(self.runtime_env), default=os.fspath)
        except TypeError as error:
            raise TypeError(f"{remedy}: {error}") from None

    def _reservation(self) -> dict[str, float]:
        return {**self.resources} if self.resources and self.cpus == 0 else {"CPU": self.cpus, **self.resources}

    def pool(self) -> WorkerPool:
        """Internal: a new pool of these workers."""
        if sys.platform == "win32":
            raise UsageError("Ray workers need Linux or macOS. On Windows, use workers=n.")
        bundle = {name: float(amount) for name, amount in self._reservation().items()}
        return RayPool(self.count, find_cluster(self.address, self.runtime_env, bundle), self.wait)
