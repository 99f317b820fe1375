"""Torch's tensors that a copy would not do for: in shared memory, over a mapped file, or on a GPU."""

import multiprocessing
import os
import types

import numpy as np
import pytest
from support import one_pass

import feedline as fl
from feedline.snapshot import capture
from feedline.snapshot.lending import Lender

torch = pytest.importorskip("torch")


@pytest.fixture(scope="module", autouse=True)
def torch_in_the_spawner():
    with fl.Loader(fl.source([0]).map(torch.tensor), workers=1) as loader:
        list(loader)
        yield


@pytest.mark.filterwarnings("ignore:feedline.*Replacing")
def test_shared_tensors_and_their_views_are_shared_also_with_a_replacement(tmp_path):
    class Tagged(torch.Tensor):
        pass

    table, model = torch.zeros(7, 8).share_memory_(), torch.nn.Linear(8, 1).share_memory()
    model.weight.data.zero_()
    views = [
        table[0],
        table.T[:, 1],
        table.numpy()[2],
        table[3].as_subclass(Tagged),
        torch.zeros(8, dtype=torch.bfloat16).share_memory_(),
        torch.from_numpy(np.frombuffer(multiprocessing.RawArray("d", 8))),
    ]

    def fill(index):
        if index == 5 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        for view in (*views, model.weight.data[0]):
            view[index] = index + table[6, 0].item()
        return table.is_shared()

    with fl.Loader(fl.source(range(8)).map(fill), workers=2) as loader:
        for start in (0, 10):
            table[6, 0] = start
            assert all(loader)
            assert [view.tolist() for view in (*views, model.weight[0])] == [list(range(start, start + 8))] * 7


def test_tensors_that_are_shared_by_name(run_script):
    script = run_script("""
        import torch, feedline as fl
        torch.multiprocessing.set_sharing_strategy("file_system")
        seen = torch.zeros(4).share_memory_()
        list(fl.Loader(fl.source(range(4)).map(lambda index: seen[index].fill_(index).item()), workers=2))
        print(seen.tolist())
    """)
    assert script.stdout.strip() == "[0.0, 1.0, 2.0, 3.0]"


def test_a_batch_of_another_loader_is_data_and_not_shared():
    [batch] = one_pass(fl.source(range(4)).map(lambda _: torch.zeros(50_000)).batch(4), workers=1)
    one_pass(fl.source([0]).map(lambda _: batch.add_(1).numel()), workers=1)
    assert not batch.any()


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_tensor_over_a_memmap_sees_the_file_and_not_a_copy(mode, tmp_path):
    np.arange(9000).tofile(tmp_path / "tokens")
    windows = torch.from_numpy(np.memmap(tmp_path / "tokens", int, mode)[8:]).unfold(0, 9, 8)

    def read_after_a_change(_):
        np.memmap(tmp_path / "tokens", int, "r+")[17] = -1
        return windows[1, :3].tolist()

    assert one_pass(fl.source([0]).map(read_after_a_change), workers=1) == [[16, -1, 18]]


class OnGpu(torch.Tensor):
    """Says that it is on a GPU, and fails whatever would read its data. It needs no GPU."""

    @staticmethod
    def __new__(cls, *shape):
        return torch.Tensor._make_wrapper_subclass(cls, shape, device="cuda:0")

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise AssertionError(f"{function} has read a tensor on the GPU")


def test_a_tensor_on_a_gpu_may_be_held_and_is_named_when_used():
    model = torch.nn.Module()
    model.register_buffer("class_weights", OnGpu(10**6, 10**6))
    model.pad = 7
    assert one_pass(fl.source([1]).map(lambda x: x + model.pad), workers=1) == [8]
    uses = [
        lambda x: torch.ones(1) * model.class_weights,
        lambda x: torch.is_tensor(model.class_weights) and model.class_weights.cpu(),
        lambda x: model.class_weights,
    ]
    for use in uses:
        with pytest.raises(fl.ShippingError, match=r"class_weights.*cuda:0.*\.cpu\(\)"):
            one_pass(fl.source([1]).map(use), workers=1)


def test_for_another_machine_a_shared_tensor_is_refused_but_not_a_hugging_face_stream():
    rows = pytest.importorskip("datasets").Dataset.from_dict({"n": [1]}).to_iterable_dataset()
    dataset = types.SimpleNamespace(rows=rows, cache=torch.zeros(3).share_memory_()[1:])
    with pytest.raises(fl.ShippingError, match=r"dataset\.cache.*this machine"), Lender(remote=True).lending():
        capture.pack(dataset, [("dataset", dataset)])
