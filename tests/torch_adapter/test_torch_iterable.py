"""An IterableDataset is read as torch reads it, and the user is told where that repeats every sample."""

import os

import numpy as np
import pytest
import torch
import torch_support as ts
from support import error_text
from torch.utils import data

import feedline as fl
from feedline.torch import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will")


def items(loader):
    return [item for batch in loader for item in batch.tolist()]


def test_a_dataset_that_does_not_split_itself_is_named_once_and_the_cure_works():
    dataset = ts.Unsharded(6)
    loader = DataLoader(dataset, 4, num_workers=2)
    with pytest.warns(RuntimeWarning, match=r"Unsharded.*DataLoader\(fl\.stream\(lambda: dataset\)") as told:
        assert items(loader) == items(loader) == items(data.DataLoader(dataset, 4, num_workers=2))
    assert len([each for each in told if "feedline" in str(each.message)]) == 1
    assert items(DataLoader(fl.stream(lambda: dataset), 4, num_workers=2)) == list(range(6))


@pytest.mark.filterwarnings("error:feedline")
@pytest.mark.parametrize("persistent", [False, True])
def test_workers_that_shuffle_alike_and_then_split_get_no_warning(persistent):
    def run(kind):
        torch.manual_seed(0)
        loader = kind(ts.Shuffling(True), 4, num_workers=2, persistent_workers=persistent)
        return [items(loader) for _ in range(3)]

    epochs = run(DataLoader)
    assert epochs == run(data.DataLoader)
    assert all(sorted(epoch) == list(range(12)) for epoch in epochs)


def test_a_split_of_a_hugging_face_stream_stays_fixed():
    datasets = pytest.importorskip("datasets")
    rows = (
        datasets.Dataset.from_dict({"n": range(40)}).to_iterable_dataset(num_shards=4).shuffle(seed=1, buffer_size=16)
    )
    for workers in (0, 1):
        train, held_out = (DataLoader(part, None, num_workers=workers) for part in (rows.skip(8), rows.take(8)))
        trained, validated = ({row["n"] for _ in range(3) for row in loader} for loader in (train, held_out))
        assert (len(trained), len(validated), trained & validated) == (32, 8, set())


def test_quick_batches_of_an_array_that_is_filled_again_and_again():
    class Refilling(data.IterableDataset):
        def __iter__(self):
            row = np.zeros(1)
            for row[0] in range(2000):
                yield row

    assert items(DataLoader(Refilling(), None, num_workers=1)) == list(range(2000))


def test_an_error_is_never_the_end_of_the_data():
    class Failing(data.IterableDataset):
        def __iter__(self):
            yield from range(4)
            raise OSError("connection lost")

    batches = iter(DataLoader(Failing(), 2, num_workers=1))
    assert [next(batches).tolist() for _ in range(2)] == [[0, 1], [2, 3]]
    with pytest.raises(OSError, match="connection lost") as caught:
        next(batches)
    assert "Failing, on sample 4" in error_text(caught.value)


@pytest.mark.filterwarnings("ignore:feedline")
def test_a_stream_that_keeps_killing_its_worker_is_an_error():
    class Dying(data.IterableDataset):
        def __iter__(self):
            yield 0
            os._exit(3)

    with pytest.raises(fl.WorkerCrashError, match="Dying, on sample 1"):
        list(DataLoader(Dying(), num_workers=1))
