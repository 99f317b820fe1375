"""Batches on JAX's devices, and that no buffer is used again under them."""

import dataclasses
import gc
import json
import socket
import textwrap

import numpy as np
import pytest

import feedline as fl

jax = pytest.importorskip("jax")

from feedline.jax import prefetch  # noqa: E402


@dataclasses.dataclass
class Example:
    pixels: object
    name: str


def test_arrays_of_numbers_are_moved_and_the_rest_is_kept():
    pipeline = fl.source(range(3)).map(lambda i: {"x": Example(np.full(2, i, np.uint8), str(i)), "y": (i, i / 2)})
    with prefetch(fl.Loader(pipeline.batch(2), workers=0)) as loader:
        assert len(loader) == 2
        for _ in range(2):
            first, last = loader
            assert all(isinstance(leaf, jax.Array) for leaf in (first["x"].pixels, *first["y"]))
            assert (first["x"].pixels.tolist(), first["x"].name) == ([[0, 0], [1, 1]], ["0", "1"])
            assert [leaf.tolist() for leaf in last["y"]] == [[2], [1.0]]


def test_copies_start_ahead_of_the_step():
    started = []

    class Leaf:
        def __init__(self, number):
            self.number = number

        def __array__(self, *arguments, **options):
            started.append(self.number)
            return np.array(self.number)

    batches = iter(prefetch(map(Leaf, range(9))))
    assert (int(next(batches)), started) == (0, [0, 1, 2])


def test_integers_that_jax_would_wrap_are_refused_at_their_place():
    batches = iter(prefetch([{"id": np.array([value])} for value in (1, 2**40, 3)]))
    assert next(batches)["id"].tolist() == [1]
    with pytest.raises(fl.DataError, match=r"batch\['id'\].*jax_enable_x64"):
        next(batches)
    assert next(batches)["id"].tolist() == [3]


def test_a_sharding_of_another_structure_is_refused():
    with pytest.raises(fl.StructureError, match="sharding"):
        list(prefetch([{"x": np.ones(2)}], {"y": jax.devices()[0]}))


@pytest.mark.parametrize("workers", [0, 2])
def test_no_buffer_is_recycled_under_jax(workers):
    """Of every third batch JAX keeps the array, and of the next only a sum that it has yet to compute."""
    pipeline = fl.source(range(120)).map(lambda index: np.full((200, 200), index, np.float32)).batch(2)
    largest = jax.jit(lambda batch: jax.lax.fori_loop(0, 20, lambda i, most: most.clip(batch.max() + 0 * i), 0.0))
    arrays, maxima, addresses = [], [], []

    def noting(loader):
        for _ in range(3):
            for batch in loader:
                addresses.append(batch.ctypes.data)
                yield batch
            gc.collect()  # JAX lets go of some arrays only now

    with fl.Loader(pipeline, workers=workers) as loader:
        for step, batch in enumerate(prefetch(noting(loader))):
            if step % 3 == 0:
                arrays.append(batch)
            elif step % 3 == 1:
                maxima.append(largest(batch))
    assert len(set(addresses)) < len(addresses)
    assert {array.unsafe_buffer_pointer() for array in arrays} <= set(addresses), "JAX no longer aliases host memory"
    assert [np.unique(array).tolist() for array in arrays] == [[i, i + 1] for i in range(0, 120, 6)] * 3
    assert list(map(float, maxima)) == list(range(3, 120, 6)) * 3


def test_shardings_on_two_devices(run_script):
    script = """
        import jax, numpy as np
        from jax.sharding import Mesh, NamedSharding, PartitionSpec
        import feedline as fl, feedline.jax

        rows = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), PartitionSpec("data"))
        loader = fl.Loader(fl.arrays({"x": np.arange(4), "y": np.arange(4)}).batch(4))
        for sharding in (rows, {"x": rows, "y": jax.devices()[1]}):
            [batch] = feedline.jax.prefetch(loader, sharding)
            print([[(part.device.id, part.data.tolist()) for part in x.addressable_shards] for x in batch.values()])
    """
    halves, whole = [(0, [0, 1]), (1, [2, 3])], [(1, [0, 1, 2, 3])]
    env = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    output = run_script(script, env=env).stdout
    assert output.splitlines() == [str([halves, halves]), str([halves, whole])]


def test_the_state_counts_the_batches_that_were_handed_out():
    def made():
        return prefetch(fl.Loader(fl.source(range(6)).batch(1), workers=0))

    first, second = made(), made()
    next(iter(first))
    assert first.state_dict() == first.loader.state_dict()
    second.load_state_dict(first.state_dict())
    assert [batch.item() for batch in second] == [1, 2, 3, 4, 5]


def test_two_hosts_find_their_shards_and_make_one_array(start_script):
    script = """
        import json, sys, jax, numpy as np
        from jax.sharding import Mesh, NamedSharding, PartitionSpec
        import feedline as fl, feedline.jax

        address, rank = sys.argv[1], int(sys.argv[2])
        if jax.__version_info__ >= (0, 5):  # they would listen beyond the loopback, and were off until then
            jax.config.update("jax_cpu_collectives_implementation", None)
        # With all four of these given, no release looks for a cluster.
        jax.distributed.initialize(address, 2, rank, [0], "deactivate", coordinator_bind_address=address)
        rows = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), PartitionSpec("data"))
        [batch] = feedline.jax.prefetch(fl.Loader(fl.arrays(np.arange(5)).shard(tail="drop").batch(2)), rows)
        print("batch", json.dumps([batch.shape, batch.addressable_shards[0].data.tolist()]))
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    # With -c, because two scripts would write the same file.
    how, env = ["-c", textwrap.dedent(script)], {"JAX_PLATFORMS": "cpu"}
    hosts = [start_script("", address, rank, how=how, env=env) for rank in range(2)]
    assert [json.loads(host.wait_for("batch")) for host in hosts] == [[[4], [0, 2]], [[4], [1, 3]]]
