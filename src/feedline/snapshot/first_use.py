"""Recognizes a variable that its module fills on first use, as in `if _client is None: _client = connect()`.

If the program has filled one with something that can't travel, a worker loses nothing by finding it empty.
"""

import ast
import functools

_ADDERS = {"append", "add", "update", "setdefault"}


@functools.lru_cache(maxsize=256)
def is_filled_on_first_use(source: bytes, name: str) -> bool:
    """Whether every function that relies on this global or attribute first fills it, or calls one that does."""
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return False
    functions = [node for node in ast.walk(tree) if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef))]
    users = [function for function in functions if _mentions(function, name)]
    fillers = {function.name for function in users if _fills_if_empty(function, name)}
    return bool(fillers) and all(
        function.name in fillers or _only_empties(function, name) or any(_mentions(function, each) for each in fillers)
        for function in users
    )


def _is(node: ast.AST, name: str) -> bool:
    return (isinstance(node, ast.Name) and node.id == name) or (isinstance(node, ast.Attribute) and node.attr == name)


def _mentions(tree: ast.AST, name: str) -> bool:
    return any(_is(node, name) for node in ast.walk(tree))


def _values_stored(tree: ast.AST, name: str) -> list[ast.expr]:
    values = []
    for node in ast.walk(tree):
        match node:
            case ast.Assign(targets, value) if any(_mentions(target, name) for target in targets):
                values.append(value)
            case ast.AnnAssign(target, _, ast.expr() as value) if _mentions(target, name):
                values.append(value)
            case ast.Call(ast.Attribute(holder, method), [*_, value]) if method in _ADDERS and _is(holder, name):
                values.append(value)
    return values


def _makes(tree: ast.AST, name: str) -> bool:
    return any(isinstance(value, ast.Call) for value in _values_stored(tree, name))


def _fills_if_empty(function: ast.AST, name: str) -> bool:
    tests = [node for node in ast.walk(function) if isinstance(node, ast.If) and _mentions(node.test, name)]
    returns_early = any(isinstance(test.body[0], ast.Return) for test in tests)
    return any(_makes(test, name) for test in tests) or (returns_early and _makes(function, name))


def _only_empties(function: ast.AST, name: str) -> bool:
    """As `__init__` and `close` do."""
    values = _values_stored(function, name)
    return bool(values) and all(ast.unparse(value) in ("None", "{}", "[]") for value in values)
