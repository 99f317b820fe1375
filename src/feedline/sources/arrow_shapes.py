"""What an Arrow field says about the shape of its values.

Arrow stores a tensor as a flat or nested list, and keeps its shape in an extension type. A library's own extension
type is known to pyarrow only once that library is imported, so these are read from their names and metadata.
"""

import json
import pickletools
import re
from typing import Any, NamedTuple

from feedline.errors import require

_FIXED = "arrow.fixed_shape_tensor"
_VARIABLE = ("arrow.variable_shape_tensor", "ray.data.arrow_variable_shaped_tensor")
_RAY = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")
_HUGGING_FACE = re.compile(r"datasets\..*Array\dDExtensionType")


class ArrayShape(NamedTuple):
    """Of the array in one row."""

    sizes: tuple[int | None, ...]  # as stored. The first is None if it differs from row to row
    axes: tuple[int, ...]  # the order in which the stored axes are to be seen

    @classmethod
    def of(cls, sizes: Any, axes: Any = None) -> "ArrayShape":
        return cls(tuple(sizes), tuple(axes or range(len(sizes))))


def is_list(kind: Any) -> bool:
    types = require("pyarrow", "parquet").types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def without_views(schema: Any) -> Any:
    """With plain texts for the string and binary views that polars writes, as Arrow can't take, fill or test those."""
    library = require("pyarrow", "parquet")
    plain = {"string_view": library.large_string(), "binary_view": library.large_binary()}
    for place, kind in enumerate(schema.types):
        if library.types.is_dictionary(kind) and str(kind.value_type) in plain:
            kind = library.dictionary(kind.index_type, plain[str(kind.value_type)], kind.ordered)
        elif (kind := plain.get(str(kind))) is None:
            continue
        schema = schema.set(place, schema.field(place).with_type(kind))
    return schema


def is_text(kind: Any) -> bool:
    """Strings or bytes of any length."""
    return str(kind) in ("string", "large_string", "binary", "large_binary")


def has_dtype(kind: Any) -> bool:
    """Whether NumPy has a dtype for values of this type."""
    return has_null_value(kind) or cannot_hold_null(kind)


def cannot_hold_null(kind: Any) -> bool:
    """Whether it has a dtype in which no value stands for a null: that of integers or flags."""
    types = require("pyarrow", "parquet").types
    return bool(types.is_integer(kind) or types.is_boolean(kind))


def has_null_value(kind: Any) -> bool:
    """Whether its dtype can hold a null. A null float is NaN, as pandas writes NaN as null, and a null time is NaT."""
    types = require("pyarrow", "parquet").types
    return bool(types.is_floating(kind) or types.is_timestamp(kind) or types.is_date(kind) or types.is_duration(kind))


def array_shape(field: Any) -> ArrayShape | None:
    """None unless each value is one array: a number, a tensor, or a list of arrays that all have one shape."""
    name, metadata = _extension(field)
    if name == _FIXED:
        declared = json.loads(metadata)
        return ArrayShape.of(declared["shape"], declared.get("permutation"))
    if name in _RAY:
        return ArrayShape.of(_ray_sizes(metadata))
    if _HUGGING_FACE.fullmatch(name):
        return ArrayShape.of(json.loads(metadata)[0])
    if has_dtype(field.type):
        return ArrayShape.of(())
    if not is_list(field.type):
        return None
    inner = array_shape(field.type.value_field)
    if inner is None or None in inner.sizes:
        return None
    length = getattr(field.type, "list_size", None)
    return ArrayShape((length, *inner.sizes), (0, *(axis + 1 for axis in inner.axes)))


def is_variable_tensor(field: Any) -> bool:
    """Whether it is a struct of each tensor's flat `data` and its `shape`."""
    return _extension(field)[0] in _VARIABLE


def variable_tensor_axes(field: Any) -> list[int] | None:
    name, metadata = _extension(field)
    if name.startswith("ray.") or not metadata:
        return None
    axes: list[int] | None = json.loads(metadata).get("permutation")
    return axes


def holds_tensors(field: Any) -> bool:
    """Whether it is, or has at any depth, a tensor or a list of numbers whose size is fixed."""
    shape = array_shape(field)
    if shape is not None:
        return any(size is not None for size in shape.sizes)
    if is_variable_tensor(field):
        return True
    if is_list(field.type):
        return holds_tensors(field.type.value_field)
    return require("pyarrow", "parquet").types.is_struct(field.type) and any(map(holds_tensors, field.type))


def _extension(field: Any) -> tuple[str, bytes]:
    """The name and the metadata of its extension type, which are empty if it has none."""
    kind = field.type
    if not hasattr(kind, "extension_name"):
        metadata = field.metadata or {}
        return metadata.get(b"ARROW:extension:name", b"").decode(), metadata.get(b"ARROW:extension:metadata", b"")
    if hasattr(kind, "__arrow_ext_serialize__"):
        return kind.extension_name, kind.__arrow_ext_serialize__()
    # Of the types that are built into Arrow, Python sees the metadata only in their attributes or their description.
    if kind.extension_name == _FIXED:
        return _FIXED, json.dumps({"shape": kind.shape, "permutation": kind.permutation}).encode()
    if found := re.search(r"permutation=(\[[\d, ]*\])", str(kind)):
        return kind.extension_name, b'{"permutation": %s}' % found[1].encode()
    return kind.extension_name, b""


def _ray_sizes(metadata: bytes) -> Any:
    """Some releases of Ray pickle the shape. It is only read, as loading a pickle may run any code."""
    if not metadata.startswith(b"\x80"):
        return json.loads(metadata)
    return [value for operation, value, _ in pickletools.genops(metadata) if operation.name.startswith("BININT")]
