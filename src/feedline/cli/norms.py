"""What is usual among the layouts of many samples, and how one departs from it."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from feedline.cli.looks import EMPTY, FIXED, FREE, ROWS, UNKNOWN, Layout, Leaf

Oddity = tuple[str, str, str]  # its kind; the cause, which many samples may share; and what this one has

_MOSTLY, _NEARLY_ALL, _FEW_SIZES = 0.8, 0.99, 3
_ALIKE = {("int", "int64"), ("int64", "int"), ("float", "float64"), ("float64", "float"), ("int", "float")}


class Norms:
    """It counts each axis apart, so that it stays small however ragged the data is."""

    def __init__(self) -> None:
        self._count = 0
        self._paths = Counter[str]()
        self._counts: defaultdict[tuple[str, str | int], Counter[Any]] = defaultdict(Counter)
        self._commonest: dict[tuple[str, str | int], Any] = {}

    def add(self, layout: Layout, count: int) -> None:
        self._count += count
        for path, dtype, shape, sizes in layout:
            self._paths[path] += count
            if dtype != EMPTY:
                self._counts[path, "dtype"][dtype] += count
            if shape is not None and (dtype != EMPTY or sizes == FIXED):
                self._counts[path, "rank"][len(shape)] += count
                for axis, size in enumerate(shape):
                    self._counts[path, axis][size] += count

    def settle(self) -> None:
        """No more will be added. A path is usual if half of the samples have it."""
        self._commonest = {trait: counts.most_common(1)[0][0] for trait, counts in self._counts.items()}
        self._paths = Counter({path: count for path, count in self._paths.items() if 2 * count >= self._count})

    def oddities(self, layout: Layout, may_be_last: bool) -> Iterator[Oddity]:
        """The last element of a source may be a batch that is short."""
        if may_be_last and len({leaf.shape and leaf.shape[0] for leaf in layout}) == 1:
            layout = tuple(leaf._replace(sizes=ROWS) if leaf.sizes == UNKNOWN else leaf for leaf in layout)
        paths = {leaf.path for leaf in layout}
        lacks = [f"lacks `{path}`" for path in self._paths if path not in paths]
        has = [f"has `{leaf.path}` ({leaf.dtype})" for leaf in layout if leaf.path not in self._paths]
        if lacks or has:
            yield "structure", "the structure is not that of the others", ", ".join([*has[:4], *lacks[:4]])
        for leaf in layout:
            if leaf.path in self._paths:
                yield from self._of_leaf(leaf)

    def _of_leaf(self, leaf: Leaf) -> Iterator[Oddity]:
        path, dtype, shape, sizes = leaf
        usual = self._commonest.get((path, "dtype"))
        if dtype not in (usual, EMPTY) and (dtype, usual) not in _ALIKE and not self._is_whole_float(leaf):
            yield "dtype", f"`{path}` is not {usual} like the others", dtype
        rank = self._commonest.get((path, "rank"))
        if shape is None or rank is None or (dtype == EMPTY and sizes != FIXED):
            return
        norm = [self._size(path, axis, sizes) for axis in range(rank)]
        if len(shape) != rank or any(size not in (None, own) for size, own in zip(norm, shape)):
            found = f"{len(shape)} dimensions" if sizes == FREE else f"shape {shape}"
            cause = f"`{path}` is not of shape {str(tuple(norm)).replace('None', 'any')} like the others"
            if sizes == FIXED and any(2 * self._counts[path, a][size] < self._count for a, size in enumerate(norm)):
                cause = f"`{path}` has many shapes, so it can't be stacked: resize it, pad it, or collate it yourself"
            yield "shape", cause, found

    def _is_whole_float(self, leaf: Leaf) -> bool:
        """JSON writes 2.0 as 2, so a column of floats may be mostly ints."""
        dtypes = self._counts[leaf.path, "dtype"]
        return leaf.dtype == "float" and dtypes.keys() == {"int", "float"} and dtypes["int"] < _MOSTLY * dtypes.total()

    def _size(self, path: str, axis: int, sizes: str) -> int | None:
        """None if the axis is ragged."""
        if sizes == FREE or (sizes == ROWS and not axis):
            return None
        counts, usual = self._counts[path, axis], int(self._commonest[path, axis])
        if sizes == FIXED:
            return usual
        least = _MOSTLY if len(counts) <= _FEW_SIZES else _NEARLY_ALL
        return usual if counts[usual] >= least * self._counts[path, "rank"].total() else None
