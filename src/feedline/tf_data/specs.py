"""Finds the spec of a dataset from some of its elements, or reads the one that the user gave.

A spec is made of dicts, tuples and named tuples, with a `tf.TypeSpec` or None at each leaf.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from feedline.data.structure import child, child_path, fields, rebuild
from feedline.engine import Pipeline, batchings_of
from feedline.errors import DataError, StructureError, private
from feedline.tf_data.leaves import ROOT, is_composite, to_array

Shape = list[int | None]


def _like(container: Any, names: Sequence[Any], children: list[Any]) -> Any:
    """The nearest container that tf.data has."""
    if isinstance(container, tuple):
        return rebuild(container, names, children)
    return tuple(children) if isinstance(container, list) else dict(zip(names, children))


def given(spec: Any) -> Any:
    """A dtype stands for a tensor of any shape, as in the `Tout` of `tf.py_function`."""
    if isinstance(spec, tf.DType):
        return tf.TensorSpec(None, spec)
    if spec is None or isinstance(spec, tf.TypeSpec):
        return None if spec is None or spec.value_type is type(None) else spec
    if not isinstance(spec, (tuple, list, Mapping)):
        raise TypeError(f"spec is made of tf.TypeSpecs or tf.DTypes, in tuples and dicts, but it holds {spec!r}")
    names = list(spec) if isinstance(spec, Mapping) else range(len(spec))
    return _like(spec, names, [given(spec[name]) for name in names])


def infer(elements: Iterator[Any]) -> Any:
    """The tightest spec that fits them all. An error is left to come at its place, unless there is nothing else."""
    found: list[Any] = []
    errors: list[Exception] = []
    while True:
        try:
            found.append(next(elements))
        except StopIteration:
            break
        except Exception as error:
            errors.append(error)
    if found:
        return _infer(found, ROOT)
    raise errors[0] if errors else DataError("there is no element to infer a spec from: pass spec=")


def _infer(column: Sequence[Any], path: str) -> Any:
    first = column[0]
    outlines = {_outline(value) for value in column}
    if len(outlines) > 1:
        raise StructureError(f"tf.data needs one structure, but `{path}` is {' and also '.join(sorted(outlines))}")
    if first is None:
        return None
    if is_composite(first):
        return _common([tf.type_spec_from_value(value) for value in column], path)
    if (names := fields(first)) is None:
        return _dense(column, path)
    columns = ([child(value, name) for value in column] for name in names)
    return _like(first, names, [_infer(values, child_path(path, first, name)) for name, values in zip(names, columns)])


def _outline(value: Any) -> str:
    if value is None or is_composite(value):
        return f"a {type(value).__name__}"
    names = fields(value)
    return "a tensor" if names is None else f"a container of {sorted(names, key=repr)}"


def _dense(column: Sequence[Any], path: str) -> Any:
    arrays = [to_array(value, path) for value in column]
    # An empty list has no dtype of its own.
    dtypes = [array.dtype for array, value in zip(arrays, column) if array.size or type(value) is not list]
    dtype = tf.as_dtype(functools.reduce(np.promote_types, dtypes or [arrays[0].dtype]))
    return _common([tf.TensorSpec(array.shape, dtype) for array in arrays], path)


def _common(specs: list[Any], path: str) -> Any:
    common = specs[0].most_specific_common_supertype(specs[1:])
    if common is None:
        other = next(spec for spec in specs if spec != specs[0])
        raise StructureError(f"tf.data needs one type, but `{path}` is both a {specs[0]} and a {other}")
    return common


def ranks_only(spec: Any) -> Any:
    def without_sizes(leaf: Any) -> Any:
        return None if leaf is None else private(leaf, "_with_tensor_ranks_only", "tensorflow")()

    return tf.nest.map_structure(without_sizes, spec)


def _reshaped(spec: Any, change: Callable[[Shape], Shape]) -> Any:
    def reshape(leaf: Any) -> Any:
        if not isinstance(leaf, (tf.TensorSpec, tf.RaggedTensorSpec, tf.SparseTensorSpec)) or not leaf.shape.rank:
            return leaf
        shape = change(leaf.shape.as_list())
        if isinstance(leaf, tf.RaggedTensorSpec):
            return tf.RaggedTensorSpec(shape, leaf.dtype, leaf.ragged_rank, leaf.row_splits_dtype)
        return type(leaf)(shape, leaf.dtype)

    return tf.nest.map_structure(reshape, spec)


def with_any_batch_size(spec: Any) -> Any:
    return _reshaped(spec, lambda shape: [None, *shape[1:]])


def _with_any_padding(shape: Shape) -> Shape:
    """The last of three or more axes holds channels or features, which a model needs to know."""
    return [shape[0], *(None for _ in shape[1:])] if len(shape) < 3 else [shape[0], *[None] * len(shape[2:]), shape[-1]]


def widen(spec: Any, pipeline: Pipeline) -> Any:
    """Leave open the axes that the pipeline may vary, even if they were alike in the elements seen."""
    for batching in batchings_of(pipeline):
        if batching.pads:
            spec = _reshaped(spec, _with_any_padding)
        if not batching.is_always_full:
            spec = with_any_batch_size(spec)
    return spec


def looks_batched(spec: Any) -> bool:
    shapes = [getattr(leaf, "shape", tf.TensorShape([])) for leaf in tf.nest.flatten(spec) if leaf is not None]
    if not shapes or not all(shape.rank for shape in shapes):
        return False
    return len({shape[0] for shape in shapes}) == 1 and max(shape.rank for shape in shapes) > 1
