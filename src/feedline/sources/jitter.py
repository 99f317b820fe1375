"""Keeps the jitter of retries away from the user's random draws.

The clients of stores take their jitter from the global generator of `random`, on a thread of their own and while the
user's code runs. One refused request would then shift all later draws of a task, and so change its batch. Ranks with
one seed would also come back together. So these clients are given the system's generator, which has no state.
"""

import random
import sys
import types

SYSTEM = random.SystemRandom()

# It has all the names of the module `random`.
_STAND_IN = types.SimpleNamespace(**{name: getattr(SYSTEM, name, getattr(random, name)) for name in random.__all__})
_MODULES_THAT_DRAW = (
    "aiohttp.connector",
    "azure.core.pipeline.policies._authentication",
    "azure.core.pipeline.policies._authentication_async",
    "botocore.retryhandler",
    "botocore.utils",
    "gcsfs.core",
    "gcsfs.poller",
    "gcsfs.retry",
    "google.auth._exponential_backoff",
)


def divert_clients() -> None:
    """Call it before a request, once the store's library has been imported."""
    for name in _MODULES_THAT_DRAW:
        if getattr(module := sys.modules.get(name), "random", None) is random:
            vars(module)["random"] = _STAND_IN
    if backoff := getattr(sys.modules.get("botocore.retries.standard"), "ExponentialBackoff", None):
        defaults = backoff.__init__.__defaults__ or ()  # it takes `random.random` as a default argument
        backoff.__init__.__defaults__ = tuple(SYSTEM.random if each == random.random else each for each in defaults)
