"""What a function refers to: its nested code, the globals that it names, and its closure."""

import contextlib
import dis
import functools
import types
from typing import Any

_GLOBAL_OPERATIONS = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}


def nested_code(code: types.CodeType) -> list[types.CodeType]:
    """The code, and that of every function and class that is defined in it."""
    codes = [code]
    for each in codes:
        codes += (constant for constant in each.co_consts if isinstance(constant, types.CodeType))
    return codes


@functools.lru_cache(maxsize=4096)
def global_names(code: types.CodeType) -> tuple[str, ...]:
    """The globals that the code, or code nested in it, reads or writes. `co_names` has attributes too."""
    instructions = (instruction for each in nested_code(code) for instruction in dis.get_instructions(each))
    return tuple(dict.fromkeys(each.argval for each in instructions if each.opname in _GLOBAL_OPERATIONS))


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    """The variables of enclosing functions that it uses, but for those that have no value yet."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):
            found[name] = cell.cell_contents
    return found
