"""Writes docs/reference.md from the docstrings of feedline's public names: python scripts/reference.py

It reads the source and imports nothing, so it needs no framework and gives the same page on every Python. A module's
public names are those in its `__all__`, and those that it imports as `name as name`. A class's members are its own
public methods and properties, but for those whose docstring begins with "Internal". A constant's docstring is the
string on the line after it. `tests/test_docs.py` checks that the page is current, and that `faults` finds nothing.
"""

import ast
import functools
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "reference.md"
MODULES = [
    "feedline",
    "feedline.torch",
    "feedline.keras",
    "feedline.tensorflow",
    "feedline.jax",
    "feedline.image",
    "feedline.audio",
    "feedline.video",
    "feedline.ray",
]
SPECIAL_METHODS = {"__len__", "__getitem__", "__iter__"}
WIDTH = 120
OPENING = """# Reference

Every public name, with its arguments. The guide writes `feedline` as `fl`. `python scripts/reference.py` makes this
page from the docstrings, so change those and not this page."""


@dataclass
class Definition:
    """The statement that defines a public name, with the module that it is in."""

    name: str
    node: ast.ClassDef | ast.FunctionDef | ast.Assign
    module: str

    @property
    def docstring(self) -> str:
        if not isinstance(self.node, ast.Assign):
            return ast.get_docstring(self.node) or ""
        statements = _read(self.module)[1]
        rest = statements[statements.index(self.node) + 1 :]
        return ast.get_docstring(ast.Module(rest, [])) or ""

    def text_of(self, value: ast.expr) -> str:
        """A value as the source writes it. A constant is replaced by its own value."""
        if isinstance(value, ast.Name):
            constant = _find(self.module, value.id)
            return constant.text_of(constant.node.value)
        if isinstance(value, ast.Call) and value.args:  # a marked default, such as `_Default(1)`
            return self.text_of(value.args[0])
        if isinstance(value, ast.Call):  # a dataclass's `field(default_factory=dict)`
            return f"{ast.unparse(value.keywords[0].value)}()"
        return ast.get_source_segment(_read(self.module)[0], value)

    def parameters(self) -> list[str]:
        """As a signature writes them, without types. A class has those of its `__init__`."""
        function = self.node
        if isinstance(function, ast.ClassDef):
            function = {method.name: method for method in _methods(function)}.get("__init__")
            if function is None and "Args" in sections(self.docstring):  # a dataclass that users make
                fields = [field for field in self.node.body if isinstance(field, ast.AnnAssign)]
                written = [self._parameter(field.target.id, field.value) for field in fields]
                return ["*" if each == "_" else each for each in written]  # `_: KW_ONLY`
        if not isinstance(function, ast.FunctionDef):
            return []
        given = function.args
        positional = given.posonlyargs + given.args
        defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
        written = [self._parameter(each.arg, default) for each, default in zip(positional, defaults)]
        if given.vararg:
            written.append(f"*{given.vararg.arg}")
        elif given.kwonlyargs:
            written.append("*")
        written += [self._parameter(each.arg, default) for each, default in zip(given.kwonlyargs, given.kw_defaults)]
        if given.kwarg:
            written.append(f"**{given.kwarg.arg}")
        return [each for each in written if each not in ("self", "cls")]

    def members(self) -> list["Definition"]:
        if not isinstance(self.node, ast.ClassDef):
            return []
        found = []
        for method in _methods(self.node):
            member = Definition(f"{self.name}.{method.name}", method, self.module)
            is_public = not method.name.startswith("_") or (method.name in SPECIAL_METHODS and member.docstring)
            if is_public and not member.docstring.startswith("Internal"):
                found.append(member)
        return found

    def _parameter(self, name: str, default: ast.expr | None) -> str:
        if default is None:
            return name
        return f"{name}={self.text_of(default)}"


def _decorators(function: ast.FunctionDef) -> set[str]:
    return {ast.unparse(decorator).rpartition(".")[2] for decorator in function.decorator_list}


def _methods(owner: ast.ClassDef) -> list[ast.FunctionDef]:
    functions = [each for each in owner.body if isinstance(each, ast.FunctionDef)]
    return [each for each in functions if not _decorators(each) & {"overload", "setter"}]


@functools.cache
def _read(module: str) -> tuple[str, list[ast.stmt]]:
    """A module's text and its statements, with those under `if TYPE_CHECKING`."""
    path = ROOT.joinpath("src", *module.split("."))
    file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    source, statements = file.read_text(encoding="utf-8"), []
    for statement in ast.parse(source).body:
        statements += statement.body if isinstance(statement, ast.If) else [statement]
    return source, statements


def _find(module: str, name: str) -> Definition:
    """Follows imports to where a name is defined. The last definition counts, as overloads come first."""
    for statement in reversed(_read(module)[1]):
        if isinstance(statement, ast.ClassDef | ast.FunctionDef) and statement.name == name:
            return Definition(name, statement, module)
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == name:
            return Definition(name, statement, module)
        if isinstance(statement, ast.ImportFrom) and name in [alias.name for alias in statement.names]:
            return _find(statement.module, name)
    raise LookupError(f"{module} neither defines nor imports {name}")


def public(module: str) -> list[Definition]:
    """Functions and classes in alphabetical order, then errors and constants."""
    names = set(ast.literal_eval(_find(module, "__all__").node.value))
    for statement in _read(module)[1]:
        if isinstance(statement, ast.ImportFrom):
            names.update(alias.name for alias in statement.names if alias.asname == alias.name)
    ordered = sorted(names, key=lambda name: (name.isupper(), name.endswith("Error"), name.lower(), name))
    return [_find(module, name) for name in ordered]


def sections(docstring: str) -> dict[str, str]:
    """The text under each heading such as `Args:`. What comes before the first is under ""."""
    opening, *rest = re.split(r"^([A-Z][a-z]+):\n", docstring, flags=re.MULTILINE)
    return {"": opening.strip()} | {title: textwrap.dedent(text).strip() for title, text in zip(rest[::2], rest[1::2])}


def entries(section: str) -> dict[str, str]:
    """The `name: meaning` lines of a section. A meaning may go on in indented lines."""
    lines = re.sub(r"\n +", " ", section).splitlines()
    return {name: meaning for name, _, meaning in (line.partition(": ") for line in lines)}


def faults() -> Iterator[str]:
    """Each public name that has no docstring, or whose `Args:` are not its parameters."""
    for module in MODULES:
        for definition in public(module):
            for each in [definition, *definition.members()]:
                taken = {parameter.partition("=")[0].strip("*") for parameter in each.parameters()} - {""}
                arguments = entries(sections(each.docstring).get("Args", ""))
                described = {name.strip("*") for names in arguments for name in names.split(", ")}
                if not each.docstring:
                    yield f"{module}: {each.name} has no docstring"
                elif taken != described:
                    yield f"{module}: the parameters and Args of {each.name} differ in {sorted(taken ^ described)}"


def _wrapped(text: str, indent: str) -> str:
    return textwrap.fill(text, WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)


def _signature(definition: Definition, name: str) -> str:
    node = definition.node
    if isinstance(node, ast.Assign):
        return f"{name} = {definition.text_of(node.value)}"
    parameters = definition.parameters()
    is_called = isinstance(node, ast.FunctionDef) and "property" not in _decorators(node)
    if parameters or is_called:
        return f"{name}({', '.join(parameters)})"
    return name


def _paragraphs(definition: Definition, name: str, heading: str) -> Iterator[str]:
    yield f"{heading} `{name}`"
    signature = _signature(definition, name)
    if signature not in (name, f"{name}()"):
        yield f"```text\n{_wrapped(signature, '    ')}\n```"
    for title, text in sections(definition.docstring).items():
        if title in ("Args", "Attributes", "Raises"):
            if title != "Args":
                yield f"{title}:"
            items = [f"- `{names}`: {meaning}" for names, meaning in entries(text).items()]
            yield "\n".join(_wrapped(item, "  ") for item in items)
        elif title:
            yield _wrapped(f"{title}: {text}", "")
        else:
            yield text


def page() -> str:
    """The whole reference, in Markdown."""
    contents, body = ["| Module | Names |", "|---|---|"], []
    for module in MODULES:
        body.append(f"## {module}")
        links = []
        for definition in public(module):
            name = f"{module}.{definition.name}"
            links.append(f"[{definition.name}](#{name.replace('.', '').lower()})")
            body += _paragraphs(definition, name, "###")
            for member in definition.members():
                body += _paragraphs(member, member.name, "####")
        contents.append(f"| `{module}` | {', '.join(links)} |")
    return "\n\n".join([OPENING, "\n".join(contents), *body]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
    for fault in faults():
        print(fault)
