"""Columns that have no type in some files of a table, and take the one that they have in the others.

A writer that tells types from values, as pandas and `.write` do, gives Arrow's null type to a column in which one file
has only None or empty lists. The *model* is a schema with the types to read those as. It is held as bytes, since no
object of pyarrow's is sent to a worker.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from feedline.errors import require
from feedline.sources.arrow_shapes import is_list
from feedline.sources.nulls import Fill


def is_untyped(kind: Any) -> bool:
    return is_untyped(kind.value_type) if is_list(kind) else str(kind) == "null"


def model_of(schemas: Sequence[Any], fill: Fill) -> bytes:
    """The first schema, with what it lacks taken from the others, or else from the column's own value in `fill`."""
    library, (model, *others) = require("pyarrow", "parquet"), schemas
    if isinstance(fill, Mapping):
        for field in model:
            if is_untyped(field.type) and (value := fill.get(field.name)) is not None:
                is_item = is_list(field.type) and not isinstance(value, list)
                others.append(library.schema({field.name: library.infer_type([[value] if is_item else value])}))
    for other in others:
        model = _typed_like(model, other)
    return bytes(model.remove_metadata().serialize())


def parsed(model: bytes) -> Any:
    return require("pyarrow.ipc", "parquet").read_schema(require("pyarrow", "parquet").py_buffer(model))


def typed_schema(schema: Any, model: bytes) -> Any:
    return _typed_like(schema, parsed(model))


def typed_column(column: Any, kind: Any) -> Any:
    """A chunked array in the type that `typed_schema` gave it."""
    if column.type == kind:
        return column
    if is_list(column.type):
        return column.cast(kind)
    library = require("pyarrow", "parquet")
    return library.chunked_array([library.nulls(len(column), kind)])  # Arrow can't cast nulls to every type


def _typed_like(schema: Any, model: Any) -> Any:
    for place, field in enumerate(schema):
        if is_untyped(field.type) and (number := model.get_field_index(field.name)) >= 0:
            other = model.field(number)
            if not is_list(field.type):
                schema = schema.set(place, other.with_nullable(True))
            elif is_list(other.type) and other.type.value_type.num_fields == 0 == field.type.value_type.num_fields:
                schema = schema.set(place, field.with_type(require("pyarrow", "parquet").list_(other.type.value_type)))
    return schema
