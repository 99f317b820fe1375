"""Promise 3: every sample arrives once, intact and in order, and a batch is the user's to keep and to change."""

import gc
import os
import re
import sys
import time
import weakref

import numpy as np
import psutil
import pytest
from support import WINDOWS, error_text, fingerprint, one_pass, shared_memory

import feedline as fl

pytestmark = pytest.mark.usefixtures("warm_start", "nothing_left")

EVERY_KIND = pytest.mark.parametrize("workers", [0, fl.Threads(2), 2], ids=["inline", "threads", "processes"])


def test_order_holds_when_early_samples_are_slow():
    pipeline = fl.source(range(301)).map(lambda x: time.sleep(0.05 * (x % 100 == 0)) or x).batch(3)
    assert np.concatenate(one_pass(pipeline, workers=3)).tolist() == list(range(301))


def test_a_stream_is_read_once_a_pass_whatever_the_workers(tmp_path):
    def read(shard):
        (tmp_path / f"{shard}-{os.urandom(4).hex()}").touch()
        yield from range(100 * shard, 100 * shard + 30 * shard)

    pipeline = fl.stream(read, shards=range(4)).map(lambda x: x)
    samples = one_pass(pipeline, workers=3)
    assert sorted(name[0] for name in os.listdir(tmp_path)) == ["0", "1", "2", "3"]
    assert sorted(samples) == [*range(100, 130), *range(200, 260), *range(300, 390)]
    assert samples == one_pass(pipeline, workers=0)


@EVERY_KIND
def test_a_view_that_is_kept_holds_its_batch_through_later_passes_and_close(workers):
    pipeline = fl.source(range(200)).map(lambda x: {"image": np.full(20_000, x, np.int32), "label": x}).batch(2)
    with fl.Loader(pipeline, workers=workers) as loader:
        views = [memoryview(batch["image"][1, -8:]) for index, batch in enumerate(loader) if index % 10 == 0]
        labels = [batch["label"] for batch in loader]
        for batch in loader:
            assert batch["image"].ctypes.data % 64 == batch["label"].ctypes.data % 64 == 0
            batch["image"][:] = batch["label"][:] = -1
    assert [view.tolist() for view in views] == [[x] * 8 for x in range(1, 200, 20)]
    assert np.concatenate(labels).tolist() == list(range(200))


@EVERY_KIND
def test_changing_what_arrives_changes_neither_the_source_nor_other_batches(workers):
    data = np.zeros((4, 3000))
    sources = [fl.arrays(data), fl.source(data), fl.source([data[0]] * 4), fl.stream(lambda: data)]
    batched = [fl.arrays(data).batch(4), fl.source(data).batch(1), fl.source(range(4)).batch(2).map(lambda _: data)]
    with fl.Loader(fl.concat(sources + batched).repeat(2), workers=workers) as loader:
        for element in loader:
            assert not element.any()
            element += 1
    assert not data.any()


@pytest.mark.parametrize("layouts", ["CF", "FC", "CS"])
@pytest.mark.parametrize("shape", [(6,), (3, 4), (0, 4)])
def test_small_arrays_of_any_layout_share_a_batch(layouts, shape):
    expected = np.arange(4 * np.prod(shape)).reshape(4, *shape)

    def sample(index):
        row, layout = expected[index], layouts[index % 2]
        return row[::-1].copy()[::-1] if layout == "S" else np.array(row, order=layout)

    [batch] = one_pass(fl.source(range(4)).map(sample).batch(4), workers=0)
    np.testing.assert_array_equal(batch, expected, strict=True)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("width", [2, 50_000], ids=["small", "large"])
def test_code_that_fills_one_buffer_again_and_again(workers, width):
    buffer = np.zeros(width)

    def load(index):
        buffer[:] = index
        return buffer

    data = fl.source(range(8)).map(load)
    ways = [data.batch(4), data.filter(len).batch(4), data.batch(4, pad=0), data.batch(4, collate=np.stack)]
    ways += [fl.stream(lambda: map(load, range(8))).batch(4), fl.source([8]).flat_map(lambda n: map(load, range(n)))]
    rows = np.vstack(one_pass(fl.concat([*ways, data]), workers=workers))
    assert rows[:, -1].reshape(-1, 8).tolist() == [list(range(8))] * 7


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("width", [3, 50_000], ids=["small", "large"])
def test_another_shape_is_an_error_with_the_index_and_never_a_broadcast(workers, width):
    odd = []
    pipeline = fl.source(range(40)).map(lambda x: {"image": np.ones(odd[0] if x == 13 else (2, width))}).batch(4)
    with fl.Loader(pipeline, workers=workers) as loader:
        for odd[:] in ([(1, width)], [(width,)], [()], [(width, 2)], [(1, 2, width)]):
            with pytest.raises(fl.StructureError) as caught:
                list(loader)
            text = error_text(caught.value)
            assert re.search(r"\b13\b", text) and "image" in text and str(odd[0]) in text and str((2, width)) in text


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("width", [3, 50_000], ids=["small", "large"])
def test_dtypes_promote_as_in_numpy_stack(workers, width):
    values = [1, 2, 3, 4, 1, 2, 2.5, 4, np.uint8(200), np.int8(-1), True, np.float16(0.5), True, True, 2**40, False]
    samples = [(value, np.full(width, value)) for value in values]
    batches = one_pass(fl.source(samples).map(lambda x: x).batch(4), workers=workers)
    expected = [tuple(map(np.stack, zip(*samples[start : start + 4]))) for start in range(0, 16, 4)]
    assert [fingerprint(a) == fingerprint(b) for a, b in zip(batches, expected, strict=True)] == [True] * 4


@pytest.mark.skipif(WINDOWS, reason="Windows has no limit on descriptors to lower")
def test_every_batch_can_be_kept_under_256_descriptors(run_script):
    script = run_script("""
        import resource, numpy as np, feedline as fl
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        pipeline = fl.source(range(3000)).map(lambda x: (np.full(5000, x, np.int32), x)).batch(2)
        with fl.Loader(pipeline, workers=3) as loader:
            kept = [*loader, *loader]
        labels = np.concatenate([labels for _, labels in kept]).tolist()
        print(labels == [*range(3000)] * 2, all((rows == labels[:, None]).all() for rows, labels in kept))
    """)
    assert (script.stdout, script.stderr) == ("True True\n", "")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /dev/shm")
def test_the_size_of_dev_shm_is_no_limit():
    before = shared_memory()
    with fl.Loader(fl.source(range(80)).map(lambda x: np.full(1 << 20, x, np.uint8)).batch(8), workers=2) as loader:
        kept = list(loader)
        assert [name for _, name in shared_memory() - before if name.startswith("/dev/shm")] == []
    assert [row[-1] for batch in kept for row in batch] == list(range(80))


def test_only_the_view_of_a_huge_array_travels():
    before = psutil.Process().memory_info().rss
    views = one_pass(fl.source(range(20)).map(lambda x: np.full((1000, 2000), x)[::500, 3]), workers=1)
    assert [view.tolist() for view in views] == [[x, x] for x in range(20)]
    assert psutil.Process().memory_info().rss - before < 16e6


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells shared pages from private ones")
@pytest.mark.parametrize("kind", ["array", "paths"])
def test_workers_share_one_copy_of_the_data(kind):
    def private_memory(data):
        pipeline = fl.source(data).map(lambda row: (os.getpid(), max(row[::512]))).batch(500)
        with fl.Loader(pipeline.repeat(2), workers=2) as loader:
            workers = {int(pids[0]) for pids, _ in loader}
            # Pages that only one worker has read count as its own, so count only what is not backed by a file.
            infos = [psutil.Process(pid).memory_info() for pid in workers]
        return max(info.rss - info.shared for info in infos)

    data = np.ones((3000, 4096)) if kind == "array" else [f"/data/train/{x:0200}.jpg" for x in range(300_000)]
    assert private_memory(data) - private_memory(data[:500]) < 30e6


def test_memory_and_descriptors_are_flat_over_time(run_script):
    script = run_script("""
        import numpy as np, psutil, feedline as fl
        def usage():
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            handles = sum(p.num_handles() if psutil.WINDOWS else p.num_fds() for p in family)
            return np.array([sum(p.memory_info().rss for p in family), handles, len(family)])

        class Dataset:
            def __len__(self): return 16
            def __getitem__(self, index): return self.table[:20_000] + len(self.notes)

        dataset = Dataset()
        loader = fl.Loader(fl.source(dataset).batch(4), workers=1)
        for epoch in range(120):
            dataset.table, dataset.notes = np.full(100_000 + 4000 * (epoch % 7), epoch), bytes(1 << 20)
            for step, batch in enumerate(loader):
                if step == epoch % 8:
                    break
            if epoch == 30:
                before = usage()
        print(*usage() - before)
    """)
    memory, handles, processes = map(int, script.stdout.split())
    assert memory < 30e6 and handles < 20 and processes <= 0


def test_batches_of_arrays_are_freed_without_the_collector():
    pipeline = fl.arrays(np.ones((512, 64), np.float32), np.arange(512)).shuffle().batch(32)
    gc.disable()
    try:
        with fl.Loader(pipeline, workers=0) as loader:
            roots = [weakref.ref(features.base) for features, _ in loader]
            assert sum(root() is not None for root in roots) == 0 < len(roots)
    finally:
        gc.enable()
