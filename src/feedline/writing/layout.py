"""The layout of samples: their containers, and the type of each leaf. It is plain data, which a manifest holds.

Each leaf becomes one column. A layout holds no sizes, so that shards have one schema whether or not the shapes of their
arrays vary. Each shard works out its own layout, and `merged` checks that they all agree.
"""

import itertools
import json
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from feedline.caching.records import defined_class, field_names, instance_of
from feedline.data.structure import child_path
from feedline.errors import StructureError
from feedline.tensors import as_array, as_tensor, dtype_name, is_plain_tensor

_PYTHON = {bool: "bool", int: "int64", float: "float64", str: "str", bytes: "bytes"}
# The dtype of these changes with their length, so they come back as Python's own.
_TEXT: dict[type, str] = {np.str_: "str", np.bytes_: "bytes"}
_REMEDY = "Before .write(), turn it into a NumPy array of numbers, bytes, a string, or plain lists and dicts."


@dataclass(frozen=True)
class Leaf:
    """What one column holds.

    Args:
        kind: "python" for Python's own values and lists, "scalar" and "array" for NumPy's, or "tensor" for torch's.
            It is empty as long as only None has been seen.
        dtype: NumPy's, "str" or "bytes". It is "json" for a list of other plain data, and empty for empty lists.
        ndim: The number of axes. A list has one.
        torch_dtype: That of a tensor, which NumPy may lack.
        has_none: Some samples have None here.
        has_nan: Some have a single number that is NaN.
    """

    kind: str = ""
    dtype: str = ""
    ndim: int = 0
    torch_dtype: str = ""
    has_none: bool = False
    has_nan: bool = False

    def __str__(self) -> str:
        if not self.kind:
            return "None"
        if self.kind != "python":
            return f"a {self.ndim}-d {self.kind} of {self.torch_dtype or np.dtype(self.dtype)}"
        name = self.dtype.removesuffix("64").replace("json", "mixed or nested data")
        return f"a list of {name or 'nothing'}" if self.ndim else f"a Python {name}"

    @property
    def is_numeric(self) -> bool:
        return self.dtype not in ("", "str", "bytes", "json")

    @property
    def is_raw(self) -> bool:
        """Whether Parquet and TFRecord hold its bytes: they lack its dtype, or would spend four bytes on each pixel."""
        if not self.is_numeric:
            return False
        dtype = np.dtype(self.dtype)
        return dtype.kind not in "biuf" or dtype.itemsize > 8 or (dtype.itemsize == 1 and self.ndim > 1)

    def texts(self, value: Any) -> Any:
        """A value that is not numeric, as a string, bytes or a list of those."""
        return list(map(json.dumps, value)) if self.dtype == "json" else value

    def restored(self, stored: Any, shape: Sequence[int] | None = None) -> Any:
        """The value, from what `texts` gave, or from an array's bytes or numbers."""
        if self.dtype == "json":
            return list(map(json.loads, stored))
        if not self.is_numeric:
            return list(stored) if self.ndim else stored
        if isinstance(stored, bytes):
            array = np.frombuffer(stored, self.dtype).copy()
        else:
            array = np.asarray(stored).astype(self.dtype, copy=False)
        if shape is not None or not self.ndim:
            array = array.reshape(() if shape is None else shape)
        if self.kind == "python":
            return array.tolist()
        if self.kind == "tensor":
            return as_tensor(array, self.torch_dtype)
        return array[()] if self.kind == "scalar" else array


@dataclass(frozen=True)
class Branch:
    """A container.

    Args:
        kind: "dict", "tuple" or "list", or else the module and name of a named tuple or a dataclass, as "module:Name".
        children: The layout under each key, position or field name.
    """

    kind: str
    children: dict[str | int, "Leaf | Branch"]

    def __str__(self) -> str:
        return f"a {self.kind.rpartition(':')[2]} of {list(self.children)}"


Layout = Leaf | Branch


class Column(NamedTuple):
    """One leaf of some samples. Tensors are held as arrays."""

    name: str
    leaf: Leaf
    values: Sequence[Any]


def take_apart(samples: Sequence[Any]) -> tuple[Layout, list[Column]]:
    """The layout of the samples, and their columns."""
    found: list[Sequence[Any]] = []
    layout = _take_apart(samples, "sample", found)
    return layout, [Column(name, leaf, values) for (name, leaf), values in zip(named_leaves(layout), found)]


def _take_apart(values: Sequence[Any], path: str, columns: list[Sequence[Any]]) -> Layout:
    """Appends the values of each leaf to `columns`."""
    present = [value for value in values if value is not None]
    leaf = _leaf_of(present, path)
    if leaf is not None:
        if leaf.kind == "tensor":
            values = [None if value is None else as_array(value) for value in values]
        columns.append(values)
        if (leaf.kind, leaf.dtype) == ("python", "int64"):
            _expect_64_bits(list(itertools.chain.from_iterable(present)) if leaf.ndim else present, path)
        has_nan = leaf.is_numeric and not leaf.ndim and any(map(operator.ne, present, present))
        return replace(leaf, has_none=len(present) < len(values), has_nan=has_nan)
    first = present[0]
    if (odd := _first_unlike(first, values)) is not first:
        raise _unlike(path, _outline(first, path), _outline(odd, path))
    kind, keys = _container(first, path)
    children = {}
    for key in keys:
        take = operator.attrgetter(key) if ":" in kind else operator.itemgetter(key)
        children[key] = _take_apart(list(map(take, values)), child_path(path, first, key), columns)
    return Branch(kind, children)


def _expect_64_bits(integers: Sequence[int], path: str) -> None:
    if min(integers) < -(2**63) or max(integers) >= 2**63:
        raise StructureError(f"`{path}` has an integer that is no int64. Make it a numpy.uint64 or a string.")


def _leaf_of(values: Sequence[Any], path: str) -> Leaf | None:
    """None if any of them is no leaf."""
    kinds = set(map(type, values))
    if kinds == {list}:
        return _list_leaf(values)
    examples = values[:1]
    if len(kinds) > 1 or any(hasattr(example, "dtype") for example in examples):
        by_type = {(type(each), getattr(each, "dtype", None), getattr(each, "ndim", 0)): each for each in values}
        examples = list(by_type.values())
    result: Layout = Leaf()
    for example in examples:
        if (leaf := _single_leaf(example)) is None:
            return None
        result = merged(result, leaf, path)
    assert isinstance(result, Leaf)
    return result


def _single_leaf(value: Any) -> Leaf | None:
    if name := _PYTHON.get(type(value)) or _TEXT.get(type(value)):
        return Leaf("python", name)
    if is_plain_tensor(value):
        return Leaf("tensor", as_array(value).dtype.str, value.ndim, dtype_name(value))
    is_scalar = isinstance(value, np.generic)
    if (is_scalar or type(value) in (np.ndarray, np.memmap)) and value.dtype.kind in "biufcmM":
        return Leaf("scalar" if is_scalar else "array", value.dtype.str, value.ndim)
    return None


def _list_leaf(lists: Sequence[list[Any]]) -> Leaf | None:
    """None for lists that hold arrays or the like, each item of which is then a field."""
    kinds = set(map(type, itertools.chain.from_iterable(lists)))
    if not kinds:
        return Leaf("python", "", 1)
    if len(kinds) == 1 and (name := _PYTHON.get(kinds.pop())):
        return Leaf("python", name, 1)
    return Leaf("python", "json", 1) if all(map(_is_json, lists)) else None


def _is_json(value: Any) -> bool:
    """Whether JSON gives it back as it is."""
    if type(value) is list:
        return all(map(_is_json, value))
    if type(value) is dict:
        return all(type(key) is str and _is_json(item) for key, item in value.items())
    return value is None or type(value) in (bool, int, float, str)


def _container(value: Any, path: str) -> tuple[str, Sequence[Any]]:
    """A `Branch`'s kind and keys."""
    kind = type(value)
    if (names := field_names(kind)) is not None:
        return f"{kind.__module__}:{kind.__qualname__}", names
    if kind in (tuple, list):
        return kind.__name__, range(len(value))
    if isinstance(value, Mapping):
        if all(type(key) in (str, int) for key in value):
            return "dict", list(value)
        raise StructureError(f"`{path}` can't be written, as its keys are not all strings or integers: {list(value)}")
    what = f"{kind.__qualname__} of {value.dtype}" if hasattr(value, "dtype") else kind.__qualname__
    raise StructureError(f"`{path}` is a {what}, which shards can't hold. {_REMEDY}")


def _first_unlike(first: Any, values: Sequence[Any]) -> Any:
    """A value of another class than `first`, or with other keys. If there is none, it is `first` itself."""
    kind = type(first)
    keys_of: Callable[[Any], object] = type  # the fields of a dataclass follow from its class
    if isinstance(first, tuple | list):
        keys_of = len
    elif isinstance(first, Mapping):
        keys_of = kind.keys
    keys = keys_of(first)
    return next((value for value in values if type(value) is not kind or keys_of(value) != keys), first)


def _outline(value: Any, path: str) -> Layout:
    """For a message."""
    if value is None:
        return Leaf()
    if (leaf := _leaf_of([value], path)) is not None:
        return leaf
    kind, keys = _container(value, path)
    return Branch(kind, dict.fromkeys(keys, Leaf()))


def _unlike(path: str, one: Layout, other: Layout) -> StructureError:
    return StructureError(
        f"`{path}` is {one} in one sample and {other} in another, but all written samples must have one structure and "
        "one type for each leaf. Convert it before .write(). Only a leaf may be None, and only an array or a list of "
        "plain data may vary in size."
    )


def merged(one: Layout, other: Layout, path: str = "sample") -> Layout:
    """The layout of two sets of samples together. It raises if they have none."""
    if isinstance(one, Branch) and isinstance(other, Branch):
        if one.kind == other.kind and one.children.keys() == other.children.keys():
            pairs = ((key, each, other.children[key]) for key, each in one.children.items())
            return Branch(one.kind, {key: merged(left, right, f"{path}[{key!r}]") for key, left, right in pairs})
    elif isinstance(one, Leaf) and isinstance(other, Leaf):
        for vague, exact in (one, other), (other, one):
            if _is_case_of(vague, exact):
                return replace(exact, has_none=one.has_none or other.has_none, has_nan=one.has_nan or other.has_nan)
    raise _unlike(path, one, other)


def _is_case_of(vague: Leaf, exact: Leaf) -> bool:
    """None is a case of any leaf, and an empty list of any list."""
    if not vague.kind:
        return True
    is_alike = (vague.kind, vague.ndim, vague.torch_dtype) == (exact.kind, exact.ndim, exact.torch_dtype)
    return is_alike and vague.dtype in ("", exact.dtype)


def named_leaves(layout: Layout, name: str | None = None) -> list[tuple[str, Leaf]]:
    """Each leaf with its column's name: the keys that lead to it, joined by dots."""
    if isinstance(layout, Leaf):
        return [("value" if name is None else name, layout)]
    prefix = "" if name is None else f"{name}."
    return [each for key, inner in layout.children.items() for each in named_leaves(inner, f"{prefix}{key}")]


def put_together(layout: Layout, values: Iterator[Any], classes: Mapping[str, type]) -> Any:
    """One sample, from the value of each leaf in turn. `classes` are as `classes_in` gives them."""
    if isinstance(layout, Leaf):
        return next(values)
    children = [put_together(each, values, classes) for each in layout.children.values()]
    if layout.kind == "dict":
        return dict(zip(layout.children, children))
    if layout.kind == "tuple":
        return tuple(children)
    if layout.kind == "list":
        return children
    return instance_of(classes[layout.kind], children)


def classes_in(layout: Layout, holder: str) -> dict[str, type]:
    """Its named tuples and dataclasses, by kind. The program must have defined them. `holder` is for the error."""
    classes: dict[str, type] = {}
    if isinstance(layout, Branch):
        module, is_class, name = layout.kind.partition(":")
        if is_class:
            classes[layout.kind] = defined_class(holder, module, name, list(map(str, layout.children)))
        for each in layout.children.values():
            classes.update(classes_in(each, holder))
    return classes


def to_json(layout: Layout) -> dict[str, Any]:
    """The layout as a manifest holds it."""
    if isinstance(layout, Leaf):
        return {field: value for field, value in asdict(layout).items() if value}
    return {"kind": layout.kind, "children": [[key, to_json(each)] for key, each in layout.children.items()]}


def from_json(stored: Mapping[str, Any]) -> Layout:
    """The inverse of `to_json`."""
    if "children" in stored:
        return Branch(stored["kind"], {key: from_json(each) for key, each in stored["children"]})
    leaf = Leaf(**stored)
    if leaf.is_numeric and np.dtype(leaf.dtype).kind not in "biufcmM":
        raise ValueError(leaf.dtype)
    return leaf
