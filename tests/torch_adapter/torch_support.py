"""Datasets for the torch tests, in a module that workers can import, and the comparison of batches."""

import collections
import itertools
import random

import numpy as np
import torch
from torch.utils import data

Pair = collections.namedtuple("Pair", "left right")

LEAVES = {
    "int": lambda i: i,
    "float": lambda i: i / 3,
    "bool": lambda i: i % 2 == 0,
    "int, then float": lambda i: i if i % 3 else i + 0.5,
    "str": lambda i: f"sample {i}",
    "bytes": lambda i: b"%d" % i,
    "numpy scalar": lambda i: np.float16(i),
    "numpy scalar or int": lambda i: np.float32(i) if i % 2 else i,
    "array": lambda i: np.arange(6, dtype=np.uint8).reshape(2, 3) + i,
    "strided array": lambda i: (np.arange(12.0).reshape(3, 4) + i).T[::2],
    "0-d array": lambda i: np.array(i, np.int16),
    "empty array": lambda i: np.zeros((0, 4), np.float32),
    "arrays of two dtypes": lambda i: np.full(2, i, np.float32 if i % 2 else np.int64),
    "large array": lambda i: np.full((3, 64, 64), i, np.float32),
    "large arrays of two dtypes": lambda i: np.full(9000, i, np.float32 if i % 2 else np.int64),
    "tensor": lambda i: torch.arange(4) * i,
    "0-d tensor": lambda i: torch.tensor(i / 2),
    "bfloat16": lambda i: torch.full((2,), i, dtype=torch.bfloat16),
    "large tensor": lambda i: torch.full((100, 100), float(i)),
    "list of numbers": lambda i: [i, i / 2, True],
    "nested lists": lambda i: [[i, 1], [2, i]],
    "list of strings": lambda i: [str(i), "a"],
    "empty list": lambda i: [],
    "range": lambda i: range(i, i + 2),
    "shape": lambda i: torch.Size([i, 2]),
}
CONTAINERS = {
    "tuple": tuple,
    "list": list,
    "dict": lambda parts: dict(zip("abc", parts)),
    "ordered dict": lambda parts: collections.OrderedDict(zip("cba", parts)),
    "user dict": lambda parts: collections.UserDict(zip("abc", parts)),
    "named tuple": lambda parts: Pair(parts[0], parts[-1]),
}


def sample_of(form, index):
    """`form` is the name of a leaf, or the name of a container and a list of forms."""
    if isinstance(form, str):
        return LEAVES[form](index)
    return CONTAINERS[form[0]]([sample_of(part, index) for part in form[1]])


def whoami(dataset):
    info = data.get_worker_info()
    return (-1, 0, 0, True) if info is None else (info.id, info.num_workers, info.seed, info.dataset is dataset)


class Indexed(data.Dataset):
    mark = -1  # for a worker_init_fn to set

    def __init__(self, length, form="int", tells=False):
        self.length, self.form, self.tells = length, form, tells

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        sample = sample_of(self.form, int(index))
        return (sample, self.mark, whoami(self)) if self.tells else sample


class Batched(Indexed):
    def __getitems__(self, indices):
        return [self[index + 100] for index in indices]


class Filtering(Indexed):
    def __getitems__(self, indices):
        return [self[index] for index in indices[: max(1, len(indices) - 1)]]


class Unsharded(data.IterableDataset):
    def __init__(self, length, form="int"):
        self.length, self.form = length, form
        self.part = slice(None)

    def __len__(self):
        return self.length

    def __iter__(self):
        return (sample_of(self.form, index) for index in range(self.length)[self.part])


class Strided(Unsharded):
    def __iter__(self):
        worker, workers, *_ = who = whoami(self)
        for sample in itertools.islice(super().__iter__(), max(worker, 0), None, max(workers, 1)):
            yield sample, who


class Lopsided(Unsharded):
    """Worker 0 has nothing, and each later one has more."""

    def __iter__(self):
        worker = whoami(self)[0]
        return itertools.islice(super().__iter__(), None if worker < 0 else 4 * worker)


class Drawing(Strided):
    def __iter__(self):
        return ((*item, random.random(), np.random.rand(), torch.rand(2)) for item in super().__iter__())


class Random(Indexed):
    def __getitem__(self, index):
        return index, random.random(), np.random.rand(), torch.rand(()).item()


def as_text(samples):
    return repr(samples)


def channels_last(images):
    return (data.default_collate(images).contiguous(memory_format=torch.channels_last),)


def set_mark(worker):
    data.get_worker_info().dataset.mark = 10 * worker + torch.initial_seed() % 7


def shard_by_info(worker):
    info = data.get_worker_info()
    info.dataset.part = slice(info.id, None, info.num_workers)


def shard_by_argument(workers, worker):
    data.get_worker_info().dataset.part = slice(worker, None, workers)


def describe(samples):
    return {"type": type(samples).__name__, "samples": samples}


def wrap_default(samples):
    return (data.default_collate(samples),)


def plain(value):
    """Equal for two batches only if their types, structure, dtypes, shapes and values are."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return type(value), value.dtype, tuple(value.shape), value.tolist()
    if isinstance(value, dict | collections.UserDict):
        return type(value), [(key, plain(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [plain(item) for item in value]
    return type(value), value


class Shuffling(data.IterableDataset):
    """Its order comes from a generator of its own and from a global one."""

    def __init__(self, splits):
        self.splits, self.rng = splits, np.random.default_rng(3)

    def __iter__(self):
        order = self.rng.permutation(12).tolist()
        if self.splits:
            info = data.get_worker_info()
            order = order[info.id :: info.num_workers]
        if self.splits is not None:
            random.shuffle(order)
        yield from order


def seed_numpy(worker):
    np.random.seed(worker)


def _stream(splits, **arguments):
    return lambda: {"dataset": Shuffling(splits), "batch_size": 2, **arguments}


STREAMS_OF_FORMAT_1 = {
    "no workers": _stream(False),
    "read once": _stream(False, num_workers=2),
    "read once, persistent": _stream(False, num_workers=2, persistent_workers=True),
    "read once, set up": _stream(None, num_workers=2, worker_init_fn=seed_numpy),
    "split": _stream(True, num_workers=2),
    "split, persistent": _stream(True, num_workers=2, persistent_workers=True),
}
