"""Finds where the user's code may have put one library function in the place of another, as `np.float = float` does.

The value can't show that, since libraries have aliases of their own. So the user's source is read for such assignments.
"""

import functools
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from feedline.introspection import modules, origins
from feedline.introspection.objects import nested

_ASSIGNMENT = re.compile(rb"(?:^|[;:])[ \t]*(?!self\.)(\w+(?:\.\w+)+)[ \t]*=[ \t]*[A-Za-z_]", re.MULTILINE)


def to_libraries(users: set[str]) -> Iterator[tuple[Any, str]]:
    """Each installed module or class that these modules assign code to, with the attribute."""
    for user in sorted(users):
        namespace = modules.namespace_of(sys.modules.get(user))
        file = namespace.get("__file__")
        for first, *middle, last in _targets(file, origins.text_of(file)) if isinstance(file, str) else ():
            holder = namespace.get(first, sys.modules.get(first))  # a function may import it for itself
            holder = nested(holder, middle)
            is_code = issubclass(type(nested(holder, [last])), modules.CODE)
            if is_code and issubclass(type(holder), (type, types.ModuleType)):
                yield holder, last


@functools.lru_cache(maxsize=4096)
def _targets(file: str, text: bytes | None) -> list[list[str]]:
    if not file.endswith(".py") or text is None:
        return []
    return [target.decode().split(".") for target in dict.fromkeys(_ASSIGNMENT.findall(text))]
