"""A `flat_map` is seeded for each input, however the inputs travel."""

import random

import numpy as np
import pytest

import feedline as fl
from feedline.introspection.code import uses_only_its_argument


def _rare_draws(number):
    if number == 700:
        raise ValueError("bad")
    return [(number, random.random(), np.random.normal())] * (number % 3) if number % 50 < 5 else [(number, 0, 0)]


def _until_broken():
    yield from range(1011)
    raise OSError("broken")


def test_merged_inputs_of_a_stream_give_the_same_draws_and_failures():
    def run(workers):
        found = []
        pipeline = fl.stream(_until_broken).flat_map(_rare_draws).batch(1, collate=list)
        with fl.Loader(pipeline, seed=0, workers=workers, max_errors=1) as loader, pytest.raises(OSError):
            found.extend(loader)
        return found

    alone = run(0)
    assert alone[-1][0][0] == 1010
    assert run(2) == alone


class _Noisy(str):
    def split(self):
        return [random.random(), np.random.rand()]


def _imports(line):
    import random

    return [random.choice(line)]


def test_only_a_function_that_reaches_nothing_but_its_argument_may_go_unseeded():
    draw = random.random
    closed = [str.split, lambda line: line.lower().split(), lambda row: [(row["id"], len(s)) for s in row["texts"]]]
    others = [
        _imports,
        _rare_draws,
        lambda line: [draw()],
        lambda line, draw=draw: [draw()],
        lambda line, *, draw=draw: [draw()],
        lambda line: [random.random() for _ in line],
        lambda line: eval(line),
        lambda line: line.__class__.__mro__,
        lambda line: line.encode("mine"),
        eval("lambda line: [len(line)]", {"len": draw}),
    ]
    assert all(map(uses_only_its_argument, closed))
    assert not any(map(uses_only_its_argument, others))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_call_that_may_draw_is_seeded_among_those_that_are_not(workers):
    def words(function, then=None):
        rows = fl.stream(lambda: ({"text": "a b" if i % 7 else _Noisy()} for i in range(600))).flat_map(function)
        with fl.Loader((rows.map(then) if then else rows).batch(64, collate=list), seed=0, workers=workers) as loader:
            return [word for batch in loader for word in batch]

    def closed(row):
        return row["text"].split()

    def noisy(word):
        return word, random.random()

    assert words(closed) == words(lambda row: closed(row))
    assert words(closed, noisy) == words(lambda row: closed(row), noisy)
