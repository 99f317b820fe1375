"""An operator that is written outside the package, as docs/architecture.md says, works with all the rest."""

import itertools
from dataclasses import dataclass

import pytest
from support import one_pass

import feedline as fl
from feedline.ops.base import Operator, seekable_nodes
from feedline.plan.tree import followed_by
from feedline.tasks.batching import batch_count
from feedline.tasks.indexed import Moved
from feedline.tasks.sequential import UnarySequential


@dataclass(frozen=True, eq=False)
class Stride(Operator):
    n: int

    only_moves = True

    def lower(self, inputs, context):
        [node] = inputs
        length = batch_count(node.length, self.n, drop_last=False)
        if steps := seekable_nodes(inputs):
            return IndexedStride(steps[0], self.n, length)
        return SequentialStride(context.sequential(node), self.n, length)


class IndexedStride(Moved):
    def __init__(self, child, n, length):
        super().__init__(child, length)
        self.n = n

    def move(self, positions, key):
        return positions * self.n


class SequentialStride(UnarySequential):
    def __init__(self, child, n, length):
        super().__init__(child, length)
        self.n = n

    def transform(self, chunks, runner, key, at):
        seen = 0
        for chunk in chunks:
            yield list(chunk)[-seen % self.n :: self.n]
            seen += len(chunk)


INPUTS = {
    "indexed": lambda: fl.source(range(50)),
    "filtered": lambda: fl.source(range(99)).filter(lambda x: x < 50),
    "stream": lambda: fl.stream(lambda: range(50)),
}


@pytest.mark.parametrize("name", INPUTS)
def test_it_batches_and_resumes(name):
    pipeline = followed_by(INPUTS[name](), Stride("stride(3)", 3)).batch(2, collate=list)
    with fl.Loader(pipeline, workers=0) as first, fl.Loader(pipeline, workers=0) as second:
        batches = list(itertools.islice(first, 4))
        second.load_state_dict(first.state_dict())
        batches += second
    assert list(itertools.chain(*batches)) == list(range(0, 50, 3))


def test_its_fields_are_in_the_key_of_a_later_cache(tmp_path):
    for n in (3, 4):
        pipeline = followed_by(INPUTS["stream"](), Stride("stride", n)).cache(tmp_path)
        assert one_pass(pipeline, workers=0) == list(range(0, 50, n))
