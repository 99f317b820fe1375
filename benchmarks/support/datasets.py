"""The user's side of the workloads. A sample ends in its own index, which serves as its label."""

import random
import string
from collections.abc import Callable
from typing import Any

import numpy as np


def noise(shape: tuple[int, ...], dtype: Any = np.float32) -> np.ndarray:
    rng = np.random.default_rng(0)
    return rng.integers(256, size=shape, dtype=dtype) if np.dtype(dtype).kind in "iu" else rng.random(shape, dtype)


class Rows:
    """The rows of an array in memory."""

    def __init__(self, *shape: int, dtype: Any = np.float32) -> None:
        self.features = noise(shape, dtype)

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return self.features[index], index


class Columns(Rows):
    """The same, for loaders that gather a batch at a time."""

    def __init__(self, *shape: int) -> None:
        super().__init__(*shape)
        self.columns = (self.features, np.arange(len(self)))


def take(data: Columns, indices: np.ndarray) -> tuple[np.ndarray, ...]:
    return tuple(column.take(indices, axis=0) for column in data.columns)


class Sized:
    def __init__(self, length: int) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length


class Scaled(Sized):
    """A large sample that is cheap to make: one multiply."""

    def __init__(self, length: int, shape: tuple[int, ...], dtype: Any = np.float32) -> None:
        super().__init__(length)
        self.image = noise(shape, dtype)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return self.image * (index % 7), index


class Texts(Sized):
    """Greedy longest-match word pieces in pure Python, which holds the GIL throughout."""

    def __init__(self, length: int, words: int = 235, width: int = 1024) -> None:
        super().__init__(length)
        rng = random.Random(0)
        lexicon = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 9))) for _ in range(2000)]
        pieces = sorted({*string.ascii_lowercase, *(word[:size] for word in lexicon for size in (2, 4))})
        self.vocabulary = {piece: number for number, piece in enumerate(pieces, start=1)}
        self.texts = [" ".join(rng.choices(lexicon, k=words)) for _ in range(min(length, 256))]
        self.width = width

    def text(self, index: int) -> str:
        return self.texts[index % len(self.texts)]

    def tokenise(self, text: str) -> np.ndarray:
        tokens = []
        for word in text.split():
            while word:
                end = len(word)
                while word[:end] not in self.vocabulary:
                    end -= 1
                tokens.append(self.vocabulary[word[:end]])
                word = word[end:]
        return np.array((tokens + [0] * self.width)[: self.width], np.int32)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return self.tokenise(self.text(index)), index


class Files:
    """`samples` are (path, index), over a few files in the page cache."""

    def __init__(self, paths: list[str], length: int, batch_size: int) -> None:
        self.samples = [(paths[index % len(paths)], index) for index in range(length)]
        self.batch_size = batch_size

    def __len__(self) -> int:
        return len(self.samples)

    def through(self, recipe: Callable[[str], Any]) -> "Loaded":
        return Loaded(self.samples, recipe)


class Loaded(Sized):
    """A map-style dataset that calls `recipe` on each sample's source."""

    def __init__(self, samples: list[tuple[Any, int]], recipe: Callable[[Any], Any]) -> None:
        super().__init__(len(samples))
        self.samples, self.recipe = samples, recipe

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.recipe(self.samples[index][0]), index
