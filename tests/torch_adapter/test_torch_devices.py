"""Prefetching and pinning, and that no buffer is used again under a tensor."""

import dataclasses
import itertools
import threading

import numpy as np
import pytest
import torch
from support import PATIENCE
from torch.nn.utils.rnn import pack_sequence

import feedline as fl
from feedline.torch import DataLoader, prefetch

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

IMAGES = fl.source(range(240)).map(lambda index: np.full((200, 200), index, np.float32))


@dataclasses.dataclass
class Example:
    pixels: object
    name: str


class Recording:
    """A batch that moves and pins itself."""

    def __init__(self):
        self.begun, self.thread = threading.Event(), None

    def to(self, device):
        self.thread = threading.current_thread()
        self.begun.set()
        return self


def test_every_array_and_tensor_is_moved():
    frozen = np.broadcast_to(np.arange(3)[::-1], (2, 3))
    batch = {"a": (torch.ones(2), frozen), "b": Example(np.float32(1), "x"), "c": pack_sequence([torch.ones(2)])}
    [moved] = prefetch([batch], "meta")
    assert [leaf.device.type for leaf in (*moved["a"], moved["b"].pixels, moved["c"].data)] == ["meta"] * 4
    assert (moved["b"].name, moved["c"].batch_sizes.tolist()) == ("x", [1, 1])
    assert next(iter(prefetch([frozen], "cpu"))).tolist() == [[2, 1, 0]] * 2


def test_the_next_copy_runs_during_the_step():
    batches = [Recording() for _ in range(4)]
    prefetched = iter(prefetch(batches, "cpu", depth=1))
    assert next(prefetched) is batches[0]
    assert batches[1].begun.wait(PATIENCE)
    assert batches[1].thread is not threading.current_thread()
    assert not batches[2].begun.is_set()
    del prefetched
    batches[1].thread.join(PATIENCE)
    assert not batches[1].thread.is_alive()


def test_a_thread_trains_on_after_the_main_one_has_ended(run_script):
    script = run_script("""
        import threading, torch
        from feedline.torch import prefetch

        def train():
            threading.main_thread().join()
            print([batch.device.type for batch in prefetch([torch.ones(1)] * 2, "meta")])

        threading.Thread(target=train).start()
    """)
    assert script.stdout == "['meta', 'meta']\n"


def test_an_error_keeps_its_place():
    batches = iter(prefetch(DataLoader(range(5), None, collate_fn=lambda index: 6 // (index - 2)), "cpu"))
    assert [next(batches), next(batches)] == [-3, -6]
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert list(batches) == [6, 3]


def test_it_stands_for_its_loader():
    with prefetch(fl.Loader(fl.source(range(9)).shuffle().batch(9), workers=0), "cpu") as loader:
        [first], [second] = loader, loader
        loader.set_epoch(0)
        assert (len(loader), next(iter(loader)).tolist()) == (1, first.tolist())
        assert second.tolist() != first.tolist()
    with pytest.raises(fl.FeedlineError, match="closed"):
        list(loader)
    with pytest.raises(ValueError, match="depth"):
        prefetch([], "cpu", depth=0)


def test_pin_memory_without_an_accelerator_warns_as_torch_does(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    with pytest.warns(UserWarning, match="no accelerator"):
        assert [batch.tolist() for batch in DataLoader(range(2), 2, pin_memory=True)] == [[0, 1]]


@pytest.mark.parametrize("workers", [0, 1])
def test_pin_memory_reaches_every_tensor_on_a_pretend_accelerator(pretend_accelerator, monkeypatch, workers):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: ("pinned", tensor.item()))
    pipeline = fl.source(range(3)).map(lambda index: {"x": np.int64(index), "y": ["text"]})
    for dataset in (pipeline, [{"x": np.int64(index), "y": ["text"]} for index in range(3)]):
        loader = DataLoader(dataset, None, num_workers=workers, pin_memory=True, prefetch_factor=workers or None)
        assert list(loader) == [{"x": ("pinned", index), "y": ["text"]} for index in range(3)]
    assert pretend_accelerator == [3, 3] * workers


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("hold", ["view", "storage", "dlpack", "autograd"])
def test_no_buffer_is_recycled_under_a_tensor(hold, workers):
    """Of every third batch only torch holds anything. The others are dropped, so their buffers do come round."""
    weight = torch.ones((), requires_grad=True)
    keep, read = {
        "view": (lambda batch: batch[1, 5], lambda row: row[0]),
        "storage": (lambda batch: batch.untyped_storage(), lambda storage: torch.empty(0).set_(storage)[-1]),
        "dlpack": (torch.utils.dlpack.to_dlpack, lambda capsule: torch.from_dlpack(capsule)[1, 0, 0]),
        "autograd": (lambda batch: batch[1, 0, 0] * weight, lambda loss: torch.autograd.grad(loss, weight)[0]),
    }[hold]
    kept, addresses = [], []
    with DataLoader(IMAGES, batch_size=2, num_workers=workers) as loader:
        for step, batch in enumerate(itertools.chain(*[prefetch(loader, "cpu")] * 3)):
            addresses.append(batch.data_ptr())
            if step % 3 == 0:
                kept.append(keep(batch))
    assert len(set(addresses)) < len(addresses)
    assert [read(each).item() for each in kept] == list(range(1, 240, 6)) * 3


@needs_cuda
def test_on_a_gpu():
    loader = DataLoader(IMAGES, batch_size=2, num_workers=2, pin_memory=True)
    assert next(iter(loader)).is_pinned()
    means = [batch.mean(dim=(1, 2)) for batch in prefetch(loader, "cuda")]
    assert torch.cat(means).round().tolist() == list(range(240))
