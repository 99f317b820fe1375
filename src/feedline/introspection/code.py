"""What a function refers to: its nested code, the globals that it names, its closure, and keys of its argument.

It is read from the bytecode, so the source need not exist. Instructions change with each release of Python, which is
why several names stand for one operation here.
"""

import builtins
import contextlib
import dis
import functools
import types
from typing import Any

GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
# The code of every function that `functools.singledispatch` makes.
SINGLE_DISPATCH = functools.singledispatch(print).__code__  # type: ignore[attr-defined]

_GLOBAL_OPERATIONS = {*GLOBAL_LOADS, "STORE_GLOBAL", "DELETE_GLOBAL"}
# These reach a function's variables without naming them. pandas has `eval` and `query`, and numexpr `evaluate`.
_FRAME_READERS = {"locals", "vars", "eval", "exec", "query", "evaluate", "super", "breakpoint", "set_trace", "f_locals"}
# Given built-in data, these give built-in data, and run nothing of the user's or a library's.
_DATA_BUILTINS = enumerate, float, int, iter, len, list, max, min, range, reversed, sorted, str, sum, tuple, zip
_DATA_METHODS = {name for kind in (str, bytes, list, dict) for name in vars(kind) if not name.startswith("_")}
_DATA_METHODS -= {"encode", "decode"}  # anybody may register a codec


def nested_code(code: types.CodeType) -> list[types.CodeType]:
    """The code, and that of every function and class that is defined in it."""
    codes = [code]
    for each in codes:
        codes += (constant for constant in each.co_consts if isinstance(constant, types.CodeType))
    return codes


def instructions_of(code: types.CodeType) -> list[dis.Instruction]:
    """Without the prefixes for large arguments, so that those which belong together are neighbours."""
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


def all_instructions(code: types.CodeType) -> list[dis.Instruction]:
    """Those of the code, and then of the code that is nested in it."""
    return [instruction for each in nested_code(code) for instruction in instructions_of(each)]


def is_subscript(instruction: dis.Instruction) -> bool:
    """Whether it is the `[]` of `value[key]`."""
    return instruction.opname == "BINARY_SUBSCR" or (instruction.opname, instruction.argrepr) == ("BINARY_OP", "[]")


@functools.lru_cache(maxsize=4096)
def global_names(code: types.CodeType) -> tuple[str, ...]:
    """The globals that the code, or code nested in it, reads or writes. `co_names` has attributes too."""
    return tuple(dict.fromkeys(each.argval for each in all_instructions(code) if each.opname in _GLOBAL_OPERATIONS))


def globals_used_by(function: types.FunctionType) -> dict[str, Any]:
    """Those of its `global_names` that its module has, with their values."""
    namespace = function.__globals__
    return {name: namespace[name] for name in global_names(function.__code__) if name in namespace}


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    """The variables of enclosing functions that it uses, but for those that have no value yet."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):
            found[name] = cell.cell_contents
    return found


def uses_only_its_argument(function: object) -> bool:
    """Whether it can reach nothing else, like `lambda line: line.split()`, provided that it is given built-in data."""
    if type(function) is types.MethodDescriptorType:
        return function.__name__ in _DATA_METHODS
    if type(function) is not types.FunctionType or function.__closure__:
        return False
    if function.__defaults__ or function.__kwdefaults__:
        return False
    for name in global_names(function.__code__):
        if name in function.__globals__ or getattr(builtins, name, None) not in _DATA_BUILTINS:
            return False
    instructions = all_instructions(function.__code__)
    others = (each for each in instructions if each.opcode in dis.hasname and each.opname != "LOAD_GLOBAL")
    return all(each.opname in ATTRIBUTE_LOADS and each.argval in _DATA_METHODS for each in others)


def keys_read_by(function: object) -> frozenset[str] | None:
    """The keys, if a plain function uses its first argument only as `argument["key"]`. Otherwise None."""
    if type(function) is not types.FunctionType:
        return None
    code, keys = function.__code__, set()
    if not code.co_argcount or code.co_varnames[0] in code.co_cellvars or _FRAME_READERS & set(code.co_names):
        return None
    argument = code.co_varnames[0]
    instructions = instructions_of(code)
    for place, use in enumerate(instructions):
        names = use.argval if isinstance(use.argval, tuple) else (use.argval,)  # from Python 3.13, one may name two
        if use.opcode not in dis.haslocal or argument not in names:
            continue
        if "LOAD_FAST" not in use.opname or argument in names[:-1] or place + 2 >= len(instructions):
            return None
        key, access = instructions[place + 1 : place + 3]
        if not (key.opname == "LOAD_CONST" and type(key.argval) is str and is_subscript(access)):
            return None
        keys.add(key.argval)
    return frozenset(keys)
