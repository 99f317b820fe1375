"""The six promises, through the DataLoader."""

import copy
import dataclasses
import os
import pickle
import random
import signal
import threading
import time

import numpy as np
import pytest
import torch
import torch_support as ts
from support import assert_gone, error_text, needs_signals
from torch.utils import data

import feedline as fl
from feedline.torch import DataLoader

pytestmark = [pytest.mark.usefixtures("warm_workers"), pytest.mark.filterwarnings("ignore:This DataLoader will")]


class Calling(data.Dataset):
    def __init__(self, function, length=8):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


class CallingTogether(Calling):
    def __getitems__(self, indices):
        return list(map(self.function, indices))


def values(loader):
    return torch.cat(list(loader)).tolist()


# It never hangs


@pytest.mark.filterwarnings("ignore:feedline")
def test_a_deadlock_is_named_with_its_line():
    def stuck_at_5(index):
        if index == 5:
            threading.Event().wait()
        return index

    with pytest.raises(fl.StallError, match=r"(?s)Subset, on sample 5.*stuck_at_5"):
        list(DataLoader(data.Subset(Calling(stuck_at_5), range(8)), 2, num_workers=2, timeout=0.3))


def test_timeout_0_is_the_default_and_not_for_ever(monkeypatch):
    monkeypatch.setattr("feedline.torch.passes._DEFAULT_TIMEOUT", 0.3)
    with pytest.warns(RuntimeWarning), pytest.raises(fl.StallError):
        list(DataLoader(Calling(lambda index: time.sleep(600), 1), num_workers=1))


@pytest.mark.filterwarnings("ignore:feedline")
def test_a_sample_that_keeps_crashing_is_named():
    with pytest.raises(fl.WorkerCrashError, match="sample 3"):
        list(DataLoader(Calling(lambda index: os._exit(9) if index == 3 else index), 2, num_workers=2))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Calling, CallingTogether])
def test_an_error_comes_at_its_place_and_the_pass_goes_on(kind, workers):
    batches = iter(DataLoader(kind(lambda index: 6 // (index - 3)), 2, num_workers=workers))
    assert next(batches).tolist() == [-2, -3]
    with pytest.raises(ZeroDivisionError) as caught:
        next(batches)
    assert "on sample 3" in error_text(caught.value)
    assert values(batches) == [6, 3, 2, 1]


@pytest.mark.parametrize("size", [None, 2])
def test_stop_iteration_from_a_dataset_is_no_early_end(size):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(DataLoader(Calling(lambda index: next(iter(()))), size, num_workers=1))


def test_errors_of_the_sampler_the_collation_and_the_set_up():
    def keys():
        yield from range(2)
        raise LookupError("no more keys")

    batches = iter(DataLoader(range(9), 2, sampler=keys(), num_workers=2))
    assert next(batches).tolist() == [0, 1]
    with pytest.raises(LookupError, match="no more keys"):
        next(batches)
    with pytest.raises(ZeroDivisionError) as caught:
        list(DataLoader(range(4), 2, collate_fn=lambda samples: 1 / 0, num_workers=1))
    assert "collate_fn, on the batch of samples [0, 1]" in error_text(caught.value)
    with pytest.raises(ZeroDivisionError):
        list(DataLoader(range(4), worker_init_fn=lambda worker: 1 / 0, num_workers=1))


def test_samples_that_cannot_be_collated():
    with pytest.raises(fl.StructureError, match=r"sample 6 has shape \(1,\).*collate_fn"):
        list(DataLoader(Calling(lambda index: np.zeros(1 if index == 6 else 3)), 4))
    with pytest.raises(TypeError, match=r"sample\['label'\]. is a value of type NoneType"):
        list(DataLoader([{"label": None}]))
    with pytest.raises(fl.StructureError, match="empty"):
        list(DataLoader(range(3), batch_sampler=[[]]))


def test_an_endless_sampler_that_fills_one_list():
    def batches():
        keys = [0]
        while True:
            yield keys
            keys[0] += 1

    loader = DataLoader(Calling(int), batch_sampler=batches(), num_workers=2)
    assert [batch.item() for batch, _ in zip(loader, range(20))] == list(range(20))


# Your code runs as written


def test_local_dataclasses_collate():
    @dataclasses.dataclass(frozen=True, slots=True)
    class Example:
        pixels: np.ndarray
        label: int
        name: str

    [batch] = DataLoader(Calling(lambda i: Example(np.full(2, i, np.uint8), i, str(i)), 2), 2, num_workers=1)
    assert type(batch) is Example
    expected = [torch.tensor([[0, 0], [1, 1]], dtype=torch.uint8), torch.tensor([0, 1]), ["0", "1"]]
    assert ts.plain([batch.pixels, batch.label, batch.name]) == ts.plain(expected)


def test_what_cannot_travel_is_named():
    dataset = Calling(int)
    dataset.connection = (row for row in ())
    with pytest.raises(fl.ShippingError, match=r"dataset\.connection"):
        list(DataLoader(dataset, num_workers=1))


def test_default_collate_inside_a_collate_fn_uses_no_dev_shm():
    loader = DataLoader([torch.ones(2)], collate_fn=lambda rows: data.default_collate(rows).is_shared(), num_workers=1)
    assert list(loader) == [False]


def test_a_used_loader_can_be_copied_and_pickled():
    loader = DataLoader(ts.Indexed(4), 2, num_workers=1, persistent_workers=True)
    assert values(loader) == [0, 1, 2, 3]
    twins = copy.copy(loader), copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))
    loader.close()
    assert [values(twin) for twin in twins] == [[0, 1, 2, 3]] * 3
    with pytest.raises(fl.FeedlineError, match="closed"):
        list(loader)


# Every sample arrives once, intact and in order


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("size", [None, 1])
def test_a_batch_is_the_users_to_change(size, workers):
    dataset = data.TensorDataset(torch.ones(3, 2))
    loader = DataLoader(dataset, size, num_workers=workers)
    for [rows] in loader:
        rows.zero_()
    assert [rows.sum().item() for [rows] in loader] == [2, 2, 2]


# The batches depend on the seed alone


class Augmented(data.Dataset):
    def __init__(self, fuse=None):
        self.rng, self.fuse = np.random.default_rng(0), fuse

    def __len__(self):
        return 12

    def __getitem__(self, index):
        if index == 7 and self.fuse is not None and not self.fuse.exists():
            self.fuse.touch()
            os._exit(1)
        return np.array([random.random(), np.random.rand(), torch.rand(()).item(), self.rng.random()])


def two_epochs(dataset, **arguments):
    torch.manual_seed(0)
    loader = DataLoader(dataset, 3, shuffle=True, **arguments)
    return values(loader) + values(loader)


def test_draws_are_the_same_for_any_workers_and_after_a_crash(tmp_path):
    expected = two_epochs(Augmented())
    assert len(np.unique(expected)) == 2 * 12 * 4
    assert two_epochs(Augmented(), num_workers=3) == expected
    assert two_epochs(Augmented(), num_workers=2, in_order=False) == expected
    with pytest.warns(RuntimeWarning, match="Replacing"):
        assert two_epochs(Augmented(tmp_path / "fuse"), num_workers=2) == expected
    assert len(np.unique(two_epochs(Augmented(), num_workers=2, persistent_workers=True))) == 2 * 12 * 4


def test_a_dataset_that_looks_at_its_worker_keeps_to_one_process():
    loader = DataLoader(Calling(lambda index: (data.get_worker_info().id, os.getpid()), 400), None, num_workers=2)
    seen = list(loader)
    assert seen == seen[:2] * 200


# A pass sees the user's objects as they are when it begins


@pytest.mark.parametrize(("persistent", "second"), [(False, [1, 1]), (True, [0, 0])])
def test_changes_reach_the_next_pass_unless_workers_are_persistent(persistent, second):
    state = {"epoch": 0}
    loader = DataLoader(Calling(lambda index: state["epoch"], 2), num_workers=2, persistent_workers=persistent)
    assert values(loader) == [0, 0]
    state["epoch"] = 1
    assert values(loader) == second


def test_a_shared_tensor_reaches_persistent_workers_as_in_torch():
    dataset = Calling(None, 2)
    dataset.epoch = epoch = torch.tensor(0).share_memory_()
    dataset.function = lambda index: epoch.item()
    loader = DataLoader(data.Subset(dataset, [0, 1]), num_workers=2, persistent_workers=True)
    assert values(loader) == [0, 0]
    epoch += 1
    assert values(loader) == [1, 1]


def test_a_dataset_that_holds_a_part_of_itself_serves_persistent_workers():
    dataset = Calling(abs, 2)
    dataset.validation = data.Subset(dataset, [1])
    assert values(DataLoader(dataset, num_workers=1, persistent_workers=True)) == [0, 1]


def test_the_dataset_is_not_touched_before_the_first_next():
    state = {"value": "at iter"}
    loader = DataLoader(Calling(lambda index: state["value"], 1), None, num_workers=1)
    batches = iter(loader)
    state["value"] = "at next"
    assert (len(batches), list(batches)) == (1, ["at next"])


def test_arguments_that_are_set_later():
    loader = DataLoader(Calling(lambda index: os.getpid(), 2), 2)
    assert values(loader) == [os.getpid()] * 2
    loader.num_workers, loader.collate_fn = 1, set
    assert list(loader) != [{os.getpid()}]


# It leaves nothing behind


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_workers_outlive_passes_but_not_the_loader(ending, nothing_left):
    loader = DataLoader(Calling(lambda index: (os.getpid(), np.zeros(50_000))), num_workers=2)
    next(iter(loader))
    first, second = ({int(worker) for worker, _ in loader} for _ in range(2))
    assert first == second
    assert len(first) == 2
    if ending == "close":
        loader.close()
    del loader


NUMPY_SCRIPT = """
    import sys, time
    import numpy as np
    import torch
    from torch.utils.data import Dataset, IterableDataset
    from feedline.torch import DataLoader

    class Numbers(Dataset[tuple]):
        def __init__(self):
            super().__init__()
            self.rows = np.arange(8.0).reshape(4, 2)

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return self.rows[index], "torch" in sys.modules

    class Stream(IterableDataset):
        def __iter__(self):
            yield "torch" in sys.modules

    class Late(IterableDataset):
        def __iter__(self):
            from torch.utils import data

            yield data.get_worker_info().id, isinstance(self, data.IterableDataset)

    loader = DataLoader(Numbers(), 4, num_workers=2)
    print("numbers", [part.tolist() for part in next(iter(loader))])
    print("stream", list(DataLoader(Stream(), None, num_workers=2)))
    print("late", list(DataLoader(Late(), None, num_workers=1)))
    try:
        print("waiting")
        for _ in DataLoader([600], collate_fn=lambda samples: time.sleep(samples[0]), num_workers=1):
            pass
    except KeyboardInterrupt:
        print("interrupted", len(list(loader)))
    input()
"""


@needs_signals
def test_a_script_whose_workers_need_no_torch_then_ctrl_c_then_sigkill(start_script):
    script = start_script(NUMPY_SCRIPT)
    assert script.wait_for("numbers") == str([np.arange(8.0).reshape(4, 2).tolist(), [False] * 4])
    assert script.wait_for("stream") == "[False]"
    assert script.wait_for("late") == "[[0, True]]"
    script.wait_for("waiting")
    os.killpg(script.process.pid, signal.SIGINT)
    assert script.wait_for("interrupted") == "1"
    assert script.family
    script.process.kill()
    assert_gone(script.family)
    assert script.finish(code=None).stderr == ""
