"""Generated pipelines against a model in plain Python, with user code that has state and fills its objects again.

`workers=0` shares the engine's code, and so its mistakes. The model shares none: it is lists and loops, and it never
reuses an object.
"""

import dataclasses
import itertools
import random
import types

import numpy as np
import pytest

import feedline as fl

pytestmark = pytest.mark.usefixtures("warm_start")


@dataclasses.dataclass
class Record:
    values: np.ndarray


class Frame:
    def __init__(self, pixels):
        self.inner = types.SimpleNamespace(pixels=pixels)


# Each shape of sample holds one number. It is known by how to make one, and how to find the cells that hold the number.
SHAPES = {
    "array": (lambda: np.zeros(2, int), lambda sample: sample),
    "large": (lambda: {"x": np.zeros(5000, int)}, lambda sample: sample["x"]),
    "tuple": (lambda: (np.zeros(3, int), "name"), lambda sample: sample[0]),
    "list": (lambda: [0, 0], lambda sample: sample),
    "fields": (lambda: [np.zeros(2, int), np.ones(2, int)], lambda sample: sample[0]),
    "nested": (lambda: {"a": ({"b": [0]}, None)}, lambda sample: sample["a"][0]["b"]),
    "turns": (lambda: [{"ids": [0], "role": "user"}], lambda sample: sample[0]["ids"]),
    "dataclass": (lambda: Record(np.zeros(1, int)), lambda sample: sample.values),
    "object": (lambda: Frame(np.zeros(2, int)), lambda sample: sample.inner.pixels),
}


def read(shape, sample):
    [number] = set(np.asarray(SHAPES[shape][1](sample))[[0, -1]].tolist())
    return number


def write(shape, sample, number):
    cells = SHAPES[shape][1](sample)
    cells[:] = [number] * len(cells) if isinstance(cells, list) else number
    return sample


class Ring:
    """Hands out its few objects in turn. The first `fresh` are new ones, so the first samples tell nothing."""

    def __init__(self, shape, size, fresh):
        self.shape, self.fresh, self.calls = shape, fresh, 0
        self.objects = [SHAPES[shape][0]() for _ in range(size)]

    def __call__(self, number):
        self.calls += 1
        if self.calls <= self.fresh:
            return write(self.shape, SHAPES[self.shape][0](), number)
        return write(self.shape, self.objects[self.calls % len(self.objects)], number)


class Refilling:
    def __init__(self, shape):
        self.shape, self.objects = shape, [SHAPES[shape][0]() for _ in range(4)]

    def __call__(self, samples):
        return [write(self.shape, own, read(self.shape, sample) + 1) for own, sample in zip(self.objects, samples)]


class Dataset:
    def __init__(self, count, ring):
        self.count, self.ring = count, ring

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.ring(index)


def chunks(numbers, size):
    return [numbers[start : start + size] for start in range(0, len(numbers), size)]


def generate(rng, shape, stored, depth=0):
    """A pipeline, the numbers that the model says it gives, and its recipe."""

    def ring():
        return Ring(shape, rng.randint(1, 3), rng.choice([0, 0, 3]))

    count, fill = rng.randint(1, 14), ring()
    numbers = list(range(count))
    recipe = [rng.choice(["list", "dataset", "stream", "shards", "order"])]
    if recipe == ["list"]:
        stored.append([write(shape, SHAPES[shape][0](), number) for number in numbers])
        pipeline = fl.source(stored[-1])
    elif recipe == ["dataset"]:
        pipeline = fl.source(Dataset(count, fill))
    elif recipe == ["stream"]:
        pipeline = fl.stream(lambda: map(fill, range(count)))
    elif recipe == ["shards"]:
        pipeline = fl.stream(lambda shard: map(fill, range(shard, count, 2)), shards=2)
    else:
        pipeline, numbers = fl.source(Dataset(count, fill), order=lambda *_: range(count)[::-1]), numbers[::-1]
    for _ in range(rng.randint(0, 4)):
        name, n = rng.choice(sorted(OPERATORS) + ["concat"] * (depth < 1)), rng.randint(1, 4)
        if name == "concat":
            other, more, inner = generate(rng, shape, stored, depth + 1)
            pipeline, numbers, n = fl.concat([pipeline, other]), numbers + more, inner
        elif numbers:
            operator, model = OPERATORS[name]
            pipeline, numbers = operator(pipeline, n, shape, ring()), model(numbers, n)
        recipe.append((name, n))
    return pipeline, numbers, recipe


# Each is the operator on a pipeline of samples, and its model on a list of numbers.
OPERATORS = {
    "map": (
        lambda p, n, shape, fill: p.map(lambda s: fill(read(shape, s) + n)),
        lambda xs, n: [x + n for x in xs],
    ),
    "map in place": (
        lambda p, n, shape, fill: p.map(lambda s: write(shape, s, 2 * read(shape, s) + n)),
        lambda xs, n: [2 * x + n for x in xs],
    ),
    "map many": (  # the list's objects are distinct, but the next call fills them again
        lambda p, n, shape, fill: p.map(Refilling(shape), batch=n),
        lambda xs, n: [x + 1 for x in xs],
    ),
    "overlapping map": (
        lambda p, n, shape, fill: p.map(lambda s: write(shape, s, read(shape, s) + 1), concurrency=n + 1),
        lambda xs, n: [x + 1 for x in xs],
    ),
    "filter": (
        lambda p, n, shape, fill: p.filter(lambda s: read(shape, s) % (n + 1)),
        lambda xs, n: [x for x in xs if x % (n + 1)],
    ),
    "generator": (
        lambda p, n, shape, fill: p.flat_map(lambda s: map(fill, range(read(shape, s) % (n + 2)))),
        lambda xs, n: [y for x in xs for y in range(x % (n + 2))],
    ),
    "twice": (
        lambda p, n, shape, fill: p.flat_map(lambda s: [s, s]),
        lambda xs, n: [x for x in xs for _ in range(2)],
    ),
    "take": (lambda p, n, shape, fill: p.take(4 * n), lambda xs, n: xs[: 4 * n]),
    "skip": (lambda p, n, shape, fill: p.skip(n), lambda xs, n: xs[n:]),
    "repeat": (lambda p, n, shape, fill: p.repeat(2), lambda xs, n: xs * 2),
    "enumerate": (
        lambda p, n, shape, fill: p.enumerate().map(lambda pair: fill(pair[0] + read(shape, pair[1]))),
        lambda xs, n: [position + x for position, x in enumerate(xs)],
    ),
    "zip": (
        lambda p, n, shape, fill: fl.zip(
            p.map(lambda s: fill(read(shape, s))), fl.source(Dataset(n, fill)).repeat()
        ).map(lambda pair: fill(3 * read(shape, pair[0]) + read(shape, pair[1]))),
        lambda xs, n: [3 * x + position % n for position, x in enumerate(xs)],
    ),
    "round trip": (lambda p, n, shape, fill: p.batch(n).unbatch(), lambda xs, n: xs),
    "two round trips": (lambda p, n, shape, fill: p.batch(1).batch(n).unbatch().unbatch(), lambda xs, n: xs),
    "drop_last": (
        lambda p, n, shape, fill: p.batch(n, drop_last=True, collate=list).unbatch(),
        lambda xs, n: xs[: len(xs) - len(xs) % n],
    ),
    "sum": (
        lambda p, n, shape, fill: p.batch(n, collate=lambda group: fill(sum(read(shape, s) for s in group))),
        lambda xs, n: [sum(chunk) for chunk in chunks(xs, n)],
    ),
    "bucket": (
        lambda p, n, shape, fill: p.bucket(lambda s: read(shape, s) % 2, [1], n).unbatch(),
        lambda xs, n: bucketed(xs, n),
    ),
}


def bucketed(numbers, size):
    buckets, out = ([], []), []
    for number in numbers:
        bucket = buckets[number % 2]
        bucket.append(number)
        if len(bucket) == size:
            out += bucket
            bucket.clear()
    return out + buckets[0] + buckets[1]


@pytest.mark.parametrize(("workers", "count"), [(0, 25), (2, 3)])
@pytest.mark.parametrize("shape", SHAPES)
def test_pipelines_give_what_the_model_does(shape, workers, count):
    rng = random.Random(f"{shape} {workers}")
    for _ in range(count):
        stored = []
        pipeline, expected, recipe = generate(rng, shape, stored)
        if is_mixed := rng.random() < 0.3:  # the model doesn't know the order, but it knows what arrives
            other, more, recipe[len(recipe) :] = generate(rng, shape, stored)
            six = fl.source(Dataset(6, Ring(shape, 2, 0)))
            parts = [pipeline, other, six.sample(np.arange(6) == 4, 3), *six.split([0.5, 0.5], stratify=list("aabbcc"))]
            pipeline = fl.mix(parts, [1] * 5, until="all").shuffle(3)
            expected = sorted([*expected, *more, 4, 4, 4, *range(6)])
        size = rng.choice([None, 1, 5, 32])
        if size:
            pipeline = pipeline.batch(size, collate=list)
        with fl.Loader(pipeline, workers=workers, seed=0, prefetch_bytes=rng.choice([None, 1])) as loader:
            for _ in range(2):
                samples = list(itertools.chain.from_iterable(loader) if size else loader)
                found = [read(shape, sample) for sample in samples]
                assert (sorted(found) if is_mixed else found) == expected, recipe
                # Each sample is the consumer's alone.
                for number, sample in enumerate(samples):
                    write(shape, sample, -number)
                assert [-read(shape, sample) for sample in samples] == list(range(len(samples))), recipe
        for samples in stored:
            assert [read(shape, sample) for sample in samples] == list(range(len(samples))), recipe
