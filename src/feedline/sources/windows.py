"""`fl.windows`: overlapping stretches of one long array, such as a file of tokens or a time series.

The windows are a view of the array with other strides. Only the rows of a batch are ever copied.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.arguments import whole_number
from feedline.data.structure import leaves
from feedline.ops.source import IndexedSource
from feedline.plan.pipeline import Pipeline
from feedline.sources.arrays import Arrays, is_plain, map_columns
from feedline.tensors import is_plain_tensor


def windows(array: Any, size: int, stride: int | None = None) -> Pipeline:
    """`array[i * stride : i * stride + size]` for each `i` at which a whole window fits.

    Args:
        array: A NumPy array or a tensor, which may be mapped from a file; or a tuple or dict of equally long ones.
        size: The length of a window, along the first axis.
        stride: How far each window begins after the one before it. The default is `size`, so that none overlap.
    """
    size = whole_number("the window's size", size, least=1)
    step = size if stride is None else whole_number("stride", stride, least=1)
    convert = _Windowing(size, step)
    convert(array)  # refuses what is wrong now, not at the first batch
    return Pipeline(IndexedSource(f"windows(..., {size}, {step})", array, convert=convert))


@dataclass(frozen=True)
class _Windowing:
    size: int
    stride: int

    def __call__(self, structure: Any) -> "SlidingWindows":
        return SlidingWindows(structure, self.size, self.stride)


class SlidingWindows(Arrays):
    """Its `structure` holds the user's arrays, so that workers share those. A pickled view would be copied out."""

    def __init__(self, structure: Any, size: int, stride: int) -> None:
        super().__init__(structure)
        if not all(map(is_plain, leaves(self.structure))):
            raise TypeError("windows takes NumPy arrays or tensors on the CPU. Convert it with numpy.asarray.")
        if self._length < size:
            raise ValueError(f"a window of {size:,} doesn't fit into an array of {self._length:,} rows")
        self.size, self.stride = size, stride
        self._length = (self._length - size) // stride + 1
        self.row_bytes = self.row_bytes and self.row_bytes * size

    def key_values(self) -> list[object]:
        return [self.structure, self.size, self.stride]

    def rows(self) -> Any:
        return map_columns(self._view, self.structure)

    def _view(self, column: Any) -> Any:
        if is_plain_tensor(column):
            return column.unfold(0, self.size, self.stride).movedim(-1, 1)
        strides = (self.stride * column.strides[0], *column.strides)
        return np.lib.stride_tricks.as_strided(column, (len(self), self.size, *column.shape[1:]), strides)
