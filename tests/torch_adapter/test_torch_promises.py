"""The six promises, through the DataLoader."""

import copy
import dataclasses
import itertools
import json
import multiprocessing
import os
import pickle
import signal
import threading
import time

import numpy as np
import psutil
import pytest
import torch
import torch_support as ts
from support import assert_gone, error_text, needs_signals, wait_until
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
    monkeypatch.setattr("feedline.torch.runtime.DEFAULT_TIMEOUT", 0.3)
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
    assert ("on sample 3" if kind is Calling else "batch of samples [2, 3]") in error_text(caught.value)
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
    with pytest.raises(TypeError, match="NoneType"):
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
    assert values(DataLoader(dataset, 8, num_workers=1, multiprocessing_context="fork")) == list(range(8))
    with pytest.raises(fl.ShippingError, match=r"dataset\.connection.*num_workers=0") as caught:
        list(DataLoader(dataset, num_workers=1, multiprocessing_context="spawn"))
    assert "Threads" not in str(caught.value)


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


# The batches repeat


class Augmented(data.Dataset):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.rng.random()


def test_workers_that_draw_in_step_are_named_once_and_the_cure_works():
    loader = DataLoader(Augmented(), 3, num_workers=2)
    with pytest.warns(RuntimeWarning, match=r"`dataset\.rng`.*DataLoader\(fl\.source\(") as told:
        assert len({*values(loader), *values(loader)}) == 6
    assert len([each for each in told if "feedline" in str(each.message)]) == 1
    cured = DataLoader(fl.source(Augmented()), 3, num_workers=2)
    assert len({*values(cured), *values(cured)}) == 24


@pytest.mark.filterwarnings("error:feedline")
def test_workers_that_draw_apart_get_no_warning():
    def seed(worker):
        data.get_worker_info().dataset.rng = np.random.default_rng(worker)

    assert len(set(values(DataLoader(Augmented(), 3, num_workers=2, worker_init_fn=seed)))) == 12
    assert len(list(DataLoader(ts.Random(4), num_workers=2))) == 4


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


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_dataset_is_taken_at_iter(method):
    state = {"value": "at iter"}
    loader = DataLoader(Calling(lambda index: state["value"], 1), None, num_workers=1, multiprocessing_context=method)
    batches = iter(loader)
    state["value"] = "at next"
    assert (len(batches), list(batches)) == (1, ["at iter"])


def test_arguments_that_are_set_later():
    loader = DataLoader(Calling(lambda index: os.getpid(), 2), 2)
    assert values(loader) == [os.getpid()] * 2
    loader.num_workers, loader.collate_fn = 1, set
    assert list(loader) != [{os.getpid()}]


# It leaves nothing behind


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("ending", ["close", "drop"])
def test_persistent_workers_outlive_passes_but_not_the_loader(ending, method, nothing_left):
    dataset = Calling(lambda index: (os.getpid(), np.zeros(50_000)))
    loader = DataLoader(dataset, num_workers=2, persistent_workers=True, multiprocessing_context=method)
    next(iter(loader))
    first, second = ({int(worker) for worker, _ in loader} for _ in range(2))
    assert first == second
    assert len(first) == 2
    if ending == "close":
        loader.close()
    del loader


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("wrap", [lambda dataset: dataset, fl.source], ids=["dataset", "pipeline"])
@pytest.mark.parametrize("steps", [1, None])
def test_other_workers_end_with_their_pass(steps, wrap, method):
    dataset = wrap(Calling(lambda index: os.getpid()))
    loader = DataLoader(dataset, None, num_workers=2, multiprocessing_context=method)
    workers = set(itertools.islice(loader, steps))
    wait_until(lambda: not any(map(psutil.pid_exists, workers)), "the workers to end", 5)


def test_after_a_break_a_worker_finishes_the_sample_that_it_is_on(tmp_path):
    def slow(index):
        (tmp_path / f"begun {index}").touch()
        time.sleep(1.5 * index)
        (tmp_path / f"done {index}").touch()

    for _ in DataLoader(Calling(slow, 2), None, num_workers=1):
        wait_until((tmp_path / "begun 1").exists, "the second sample")
        break
    assert (tmp_path / "done 1").exists()


# The options that torch lacks


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Calling, CallingTogether])
def test_max_errors_skips_samples(kind, workers):
    dataset = kind(lambda index: index // (index not in (1, 4, 5)))
    loader = DataLoader(dataset, 2, num_workers=workers, max_errors=3)
    assert [batch.tolist() for batch in loader] == [[0], [2, 3], [6, 7]]
    assert [(error.sample, type(error.error)) for error in loader.errors] == [(n, ZeroDivisionError) for n in (1, 4, 5)]
    assert (loader.stats().skipped, len(list(loader))) == (3, 3)
    with pytest.raises(ZeroDivisionError) as caught:
        list(DataLoader(dataset, 2, num_workers=workers, max_errors=2))
    assert "max_errors=2" in error_text(caught.value)


@pytest.mark.parametrize("workers", [0, "auto"])
@pytest.mark.parametrize("dataset", [range(6), fl.source(range(6))], ids=["dataset", "pipeline"])
def test_progress_and_trace(dataset, workers, tmp_path, capsys):
    with DataLoader(dataset, 2, num_workers=workers, progress=True, trace=tmp_path / "trace.json") as loader:
        assert values(loader) == list(range(6))
    assert "3/3" in capsys.readouterr().err
    assert any(event["ph"] == "X" for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"])


def test_a_slow_training_loop_is_read_no_further_ahead_than_in_torch():
    def furthest(kind):
        count = multiprocessing.Value("i", 0)
        loader = kind(
            Calling(lambda index: setattr(count, "value", index) or 0, 1000), num_workers=1, prefetch_factor=3
        )
        for step, _ in enumerate(loader):
            time.sleep(0.01)
            if step == 100:
                time.sleep(0.3)
                return count.value
        return None

    assert furthest(DataLoader) == furthest(data.DataLoader) == 103


SCRIPT = """
    import time
    from feedline.torch import DataLoader

    loader = DataLoader(range(4), 4, num_workers=2, persistent_workers=True)
    list(loader)
    try:
        list(DataLoader([600], collate_fn=lambda samples: print("waiting") or time.sleep(samples[0]), num_workers=1))
    except KeyboardInterrupt:
        print("interrupted", len(list(loader)))
    input()
"""


@needs_signals
def test_ctrl_c_then_sigkill(start_script):
    script = start_script(SCRIPT)
    script.wait_for("waiting")
    os.killpg(script.process.pid, signal.SIGINT)
    assert script.wait_for("interrupted") == "1"
    assert script.family
    script.process.kill()
    assert_gone(script.family)
    assert script.finish(code=None).stderr == ""
