"""The user's side of the workloads. A sample ends in its own index, which serves as its label."""

import asyncio
import random
import string
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

WAIT = 0.01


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


class Waiting(Sized):
    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        time.sleep(WAIT)
        return np.zeros(32, np.float32), index

    async def fetch(self, index: int) -> tuple[np.ndarray, int]:
        await asyncio.sleep(WAIT)
        return np.zeros(32, np.float32), index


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


class Nested(Rows):
    def __getitem__(self, index: int) -> tuple[dict[str, Any], int]:
        row = self.features[index]
        sensors = {name: {"position": row[0], "velocity": row[1], "force": row[2]} for name in ("arm", "hand", "base")}
        step = {"reward": index / 7, "done": index % 50 == 0, "action": (row[3], index % 4)}
        return {"sensors": sensors, "step": step}, index


class Captions(Texts):
    def __getitem__(self, index: int) -> tuple[str, str, int]:
        return f"train/{index:08d}.jpg", self.text(index).title(), index


class Blobs(Rows):
    def __getitem__(self, index: int) -> tuple[bytes, int]:
        return self.features[index % len(self.features), : 2000 + index % 6000].tobytes(), index


class Records:
    def __init__(self, length: int) -> None:
        self.records = [
            {"path": f"train/{index:08d}.jpg", "label": index % 1000, "id": index} for index in range(length)
        ]

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> tuple[int, int, int]:
        record = self.records[index]
        return len(record["path"]), record["label"], record["id"]


class Counting(Sized):
    def __getitem__(self, index: int) -> tuple[float, int]:
        return index / 3, index


class Ragged(Rows):
    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return self.features[index, : 16 + index * 37 % (self.features.shape[1] - 15)], index


class Tensors(Scaled):
    def __init__(self, length: int, shape: tuple[int, ...]) -> None:
        import torch

        self.length, self.image = length, torch.from_numpy(noise(shape))


class Lines(Texts):
    def read(self) -> Iterator[tuple[str, int]]:
        """The lines in a new order each time, which no reader can enter in the middle."""
        return ((self.text(index), index) for index in random.sample(range(len(self)), len(self)))

    def encode(self, line: tuple[str, int]) -> tuple[np.ndarray, int]:
        return self.tokenise(line[0]), line[1]


def wanted(sample: tuple[np.ndarray, int]) -> bool:
    return sample[1] % 4 != 0


class Sharded(Rows):
    SHARDS = 8

    def read_shard(self, shard: int) -> Iterator[tuple[np.ndarray, int]]:
        return (self[index] for index in range(shard, len(self), self.SHARDS))


class Documents(Ragged):
    """The first token of each is its index."""

    def __init__(self, length: int, longest: int) -> None:
        super().__init__(length, longest, dtype=np.int32)
        self.features[:, 0] = np.arange(length)

    def __getitem__(self, index: int) -> np.ndarray:
        return super().__getitem__(index)[0]


def jitter(sample: tuple[np.ndarray, int], rng: np.random.Generator) -> tuple[np.ndarray, int]:
    return sample[0] * rng.random(), sample[1]


def standardise(batch: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    return (batch[0] - batch[0].mean()) / batch[0].std(), batch[1]


def halves(sample: tuple[np.ndarray, int]) -> list[tuple[np.ndarray, int]]:
    row, index = sample
    return [(row[: len(row) // 2], 2 * index), (row[len(row) // 2 :], 2 * index + 1)]


def length_of(sample: tuple[np.ndarray, int]) -> int:
    return len(sample[0])
