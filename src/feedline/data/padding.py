"""What `pad=` and its companions mean for each leaf of a batch.

With `pad=` alone, a leaf is as large as its largest sample, so its shape differs from batch to batch, and JAX or
`torch.compile` compile anew for each. A `Padding` asks for static shapes. The leaf is first stacked as ever, and then
placed in the corner of a larger array. Its mask is made in just the same way, from samples that are all True.
"""

import dataclasses
import operator
from typing import Any

import numpy as np

from feedline.data.columns import Column, Ragged, Struct
from feedline.data.memory import Allocate
from feedline.data.packing import ADDED
from feedline.data.stacking import Mismatch, exact_pad, stack
from feedline.data.structure import child, fields
from feedline.errors import StructureError
from feedline.tensors import as_array, as_tensor, is_tensor


@dataclasses.dataclass(frozen=True)
class Padding:
    """A pad, with the shapes to fill up to. The first three may each be a structure with an entry for each leaf.

    Args:
        value: What `pad=` was given. Only a leaf that has one gets longer.
        size: The length of a sample's first axis, or a tuple for its first few axes.
        multiple: The same for a number that the length is rounded up to.
        rows: How many rows the batch must have, or 0.
        mask: The batch is paired with booleans that tell data from padding.
    """

    value: Any = None
    size: Any = None
    multiple: Any = None
    rows: int = 0
    mask: bool = False

    def key_values(self) -> list[object]:
        return list(vars(self).values())


def pads_of(pad: Any, struct: Struct, path: str) -> list[Any]:
    """The pad of each field."""
    if type(pad) is not Padding:
        return _for_each_field("pad", pad, struct, path)
    values = _for_each_field("pad", pad.value, struct, path)
    if np.isscalar(pad.value) and set(ADDED) <= set(struct.names):
        # These are packed rows, in which any other segment than 0 would pass for data.
        values = [0 if name in ADDED else value for name, value in zip(struct.names, values)]
    sizes = _for_each_field("pad_to", pad.size, struct, path)
    multiples = _for_each_field("pad_multiple", pad.multiple, struct, path)
    return [Padding(*own, pad.rows, pad.mask) for own in zip(values, sizes, multiples)]


def _for_each_field(argument: str, setting: Any, struct: Struct, path: str) -> list[Any]:
    """A single value goes to all of them, and a field that a mapping leaves out gets None."""
    names = struct.names
    given = range(len(setting)) if type(setting) is list else fields(setting)
    if given is None:
        return [setting] * len(names)
    if not set(given) <= set(names) or (isinstance(given, range) and len(given) != len(names)):
        kind = type(struct.container(names)).__name__
        raise StructureError(f"{argument}={setting!r} doesn't match `{path}`, a {kind} of {list(names)}")
    return [child(setting, name) if name in given else None for name in names]


def pad_leaf(column: Column, path: str, pad: Any, allocate: Allocate) -> Any:
    """`stack`, for a pad that may be a `Padding`."""
    if type(pad) is not Padding:
        return stack(column, path, pad, allocate)
    batch = stack(column, path, pad.value, np.empty)
    if type(batch) is list:
        blank = type(batch[0])() if type(batch[0]) in (str, bytes) else None
        return batch + [blank] * (pad.rows - len(batch))
    value = 0 if pad.value is None else pad.value
    return _enlarged(batch, _static_shape(batch, column, path, pad), value, path, allocate)


def mask_leaf(column: Column, path: str, pad: Padding, allocate: Allocate) -> Any:
    """True wherever `pad_leaf` puts data. A leaf that can only gain rows has one value for each row."""
    shapes = _row_shapes(column) if pad.value is not None else None
    if shapes is None:
        mask = np.arange(max(pad.rows, len(column))) < len(column)
    else:
        shape = _static_shape(np.broadcast_to(False, (len(column), *shapes.max(axis=0))), column, path, pad)
        mask = allocate(shape, np.dtype(bool))
        mask[...] = False
        for row, sizes in enumerate(shapes.tolist()):
            mask[row][tuple(map(slice, sizes))] = True
    return as_tensor(mask, "bool") if is_tensor(column[0]) else mask


def _row_shapes(column: Column) -> Any:
    """An array with the shape of each row, or None if they are no arrays."""
    if type(column) is Ragged and isinstance(column.values, np.ndarray):
        return np.column_stack([column.sizes, np.tile(np.array(column.values.shape[1:], int), (len(column), 1))])
    batch = stack(column, "", 0, np.empty)  # only the general route knows what becomes an array, and of which rank
    if type(batch) is list or batch.ndim == 1:
        return None
    return np.array([(*np.shape(row), *[0] * batch.ndim)[: batch.ndim - 1] for row in column])


def _static_shape(batch: Any, column: Column, path: str, pad: Padding) -> tuple[int, ...]:
    shape = [max(len(batch), pad.rows), *batch.shape[1:]]
    if pad.value is None or batch.ndim == 1:
        return tuple(shape)
    for axis, multiple in _by_axis(pad.multiple, batch, path):
        shape[axis] += -shape[axis] % multiple
    for axis, size in _by_axis(pad.size, batch, path):
        if shape[axis] > size:
            row, found = max(enumerate(map(np.shape, column)), key=lambda pair: pair[1][axis - 1 : axis])
            remedy = "Cut it in a .map(), leave it out with .filter(), or pad to more."
            raise Mismatch(row, path, f"shape {tuple(found)}", f"it is to be padded to {pad.size}", remedy, other=None)
        shape[axis] = size
    return tuple(shape)


def _by_axis(setting: Any, batch: Any, path: str) -> list[tuple[int, int]]:
    """The axes of the batch that a size or a multiple speaks of, each with its number."""
    numbers = setting if isinstance(setting, (tuple, list)) else [setting]
    if len(numbers) >= batch.ndim:
        raise StructureError(f"`{path}` has {batch.ndim - 1} dimensions, so it can't be padded to {setting}")
    return [(axis, operator.index(number)) for axis, number in enumerate(numbers, 1) if number is not None]


def _enlarged(batch: Any, shape: tuple[int, ...], value: Any, path: str, allocate: Allocate) -> Any:
    if tuple(batch.shape) == shape:
        return batch
    if is_tensor(batch):
        filler = value if batch.dtype.is_floating_point else exact_pad(value, as_array(batch).dtype, path).item()
        larger = batch.new_full(shape, filler)
    else:
        larger = allocate(shape, batch.dtype)
        larger[...] = exact_pad(value, batch.dtype, path)
        if hasattr(batch, "mask"):
            larger = np.ma.array(larger, mask=True)
    larger[tuple(map(slice, batch.shape))] = batch
    return larger
