"""A real job of two processes, on this machine's loopback, is killed in the middle of an epoch and started again."""

import json
import socket
import sys

import psutil
import pytest
from support import assert_gone

JOB = """
    import json, os, sys
    import numpy as np, torch
    import feedline as fl
    from feedline.torch import DataLoader, prefetch

    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    del os.environ["RANK"], os.environ["WORLD_SIZE"]  # so that only torch.distributed can tell

    def tell(name, value):
        os.write(1, f"{name} {rank} {json.dumps(value)}\\n".encode())

    def sample(index):
        return index, np.random.rand(3).astype(np.float32)

    SAMPLES = fl.source(range(43)).shuffle().shard(tail="drop").map(sample)

    def train(workers, checkpoint=None, stop=None):
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
        loader = prefetch(fl.Loader(SAMPLES.batch(4), workers=workers, seed=0), "cpu")
        parts, first, seen = {"model": model, "optimizer": optimizer, "loader": loader}, 0, []
        if checkpoint:
            first = checkpoint["loader"]["epoch"]
            for name, part in parts.items():
                part.load_state_dict(checkpoint[name])
        for epoch in range(first, 3):
            for step, (indices, rows) in enumerate(loader):
                optimizer.zero_grad()
                (model(rows)[:, 0] - indices / 43).square().mean().backward()
                optimizer.step()
                seen += indices.tolist()
                if (epoch, step + 1) == stop and rank == 0:
                    torch.save({name: part.state_dict() for name, part in parts.items()}, "checkpoint.pt")
                if (epoch, step) == stop:
                    tell("waiting", os.getpid())
                    sys.stdin.readline()
        return [part.tolist() for part in model.parameters()], seen

    def part_of_loader(seed, **arguments):
        torch.manual_seed(seed)
        try:
            return [int(index) for index, _ in DataLoader(SAMPLES, **arguments)]
        except fl.FeedlineError as error:
            return str(error)

    if os.path.exists("checkpoint.pt"):
        tell("resumed", train(2, torch.load("checkpoint.pt")))
    else:
        tell("unbroken", train(0))
        given = torch.Generator().manual_seed(7)
        tell("loaders", [part_of_loader(7), part_of_loader(rank, generator=given), part_of_loader(rank)])
        train(1, stop=(1, 2))
    torch.distributed.destroy_process_group()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the name of the loopback interface is Linux's")
def test_a_torchrun_job_that_is_killed_ends_with_the_same_weights(start_script):
    def torchrun():
        with socket.create_server(("127.0.0.1", 0)) as free:
            place = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
        how = ["-m", "torch.distributed.run", "--nproc-per-node=2", *place, "script.py"]
        return start_script(JOB, how=how, env={"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"})

    def told(job, name):
        return [json.loads(job.wait_for(f"{name} {rank}")) for rank in range(2)]

    job = torchrun()
    (weights, one), (_, other) = told(job, "unbroken")
    assert (len(one), len(other), len({*one[:21], *other[:21]})) == (63, 63, 42)

    alike, given, unlike = zip(*told(job, "loaders"))
    assert alike == given
    assert len({*given[0], *given[1]}) == 42
    assert sum("same seed on every rank" in str(part) for part in unlike) == 1

    for process in [*map(psutil.Process, told(job, "waiting")), job.process]:
        process.kill()
    assert_gone(job.family)
    assert told(torchrun(), "resumed") == [[weights, one[21 + 8 :]], [weights, other[21 + 8 :]]]
