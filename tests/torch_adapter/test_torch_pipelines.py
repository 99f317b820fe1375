"""A pipeline in the place of a dataset."""

import itertools

import numpy as np
import pytest
import torch
import torch_support as ts
from torch.utils import data

import feedline as fl
from feedline.torch import DataLoader

NUMBERS = fl.source(range(7))


@pytest.mark.parametrize("workers", [0, 2])
def test_its_batches_keep_their_structure_and_become_tensors(workers):
    loader = DataLoader(NUMBERS.map(lambda i: (np.float32(i), {"name": str(i)})).batch(4), num_workers=workers)
    expected = [
        (torch.tensor([0.0, 1, 2, 3]), {"name": list("0123")}),
        (torch.tensor([4.0, 5, 6]), {"name": list("456")}),
    ]
    assert (len(loader), ts.plain(list(loader))) == (2, ts.plain(expected))


def test_the_arguments_that_batch():
    assert list(DataLoader(NUMBERS)) == list(range(7))
    assert [batch.tolist() for batch in DataLoader(NUMBERS.take(2), batch_size=1)] == [[0], [1]]
    loader = DataLoader(NUMBERS, batch_size=3, drop_last=True, collate_fn=sum)
    assert (len(loader), list(loader)) == (2, [3, 12])
    assert list(DataLoader(NUMBERS.take(2), collate_fn=str)) == ["0", "1"]


@pytest.mark.parametrize("arguments", [{"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_torchs_seed_and_the_epoch_fix_the_order(arguments):
    def loader(seed, **arguments):
        torch.manual_seed(seed)
        return DataLoader(fl.source(range(50)), shuffle=True, **arguments)

    inline = loader(0)
    first, second = list(inline), list(inline)
    assert sorted(first) == list(range(50))
    assert second != first != list(loader(1))
    parallel = loader(0, **arguments)
    assert [list(parallel), list(parallel)] == [first, second]
    parallel.set_epoch(0)
    assert list(parallel) == first


def test_its_workers_are_set_up():
    state = {}
    pipeline = NUMBERS.take(1).map(lambda _: (state["worker"], data.get_worker_info().num_workers))
    assert list(DataLoader(pipeline, num_workers=1, worker_init_fn=lambda worker: state.update(worker=worker))) == [
        (0, 1)
    ]


def test_a_stream_that_takes_its_workers_part_is_read_whole():
    def part():
        info = data.get_worker_info()
        return range(info.id, 7, info.num_workers)

    assert list(DataLoader(fl.stream(part), num_workers=2)) == list(range(7))


def test_its_state_is_made_only_when_it_is_asked_for_and_outlasts_the_workers(monkeypatch):
    made, state_dict = [], fl.Loader.state_dict
    monkeypatch.setattr(fl.Loader, "state_dict", lambda loader: made.append(loader) or state_dict(loader))
    with DataLoader(NUMBERS.filter(bool)) as loader:
        assert list(itertools.islice(loader, 4)) == [1, 2, 3, 4]
    assert made == []
    resumed = DataLoader(NUMBERS.filter(bool))
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == [5, 6]


def test_what_a_pipeline_cannot_do():
    with pytest.raises(ValueError, match="no sampler"):
        DataLoader(NUMBERS, sampler=[0])
    with pytest.raises(TypeError, match="not known"):
        len(DataLoader(NUMBERS.filter(bool)))
    with pytest.raises(TypeError, match=r"feedline\.torch\.prepare"):
        list(data.DataLoader(DataLoader(NUMBERS).dataset))


@pytest.mark.parametrize("dataset", [NUMBERS.map(abs), range(7)])
def test_stats_are_those_of_the_workers(dataset):
    loader = DataLoader(dataset, 2, num_workers=2)
    assert loader.stats().batches == 0
    list(loader)
    assert (loader.stats().batches, loader.stats().workers) == (4, 2)


def test_torchs_own_classes_do_not_take_a_pipeline_for_a_dataset():
    """They would give the first epoch's order and draws in every epoch."""
    pipeline = NUMBERS.shuffle()
    for dataset in pipeline, data.Subset(pipeline, [0]), data.ConcatDataset([pipeline]):
        for batch_size in 2, None:
            with pytest.raises(TypeError, match=r"feedline\.torch\.DataLoader"):
                list(data.DataLoader(dataset, batch_size))
