"""One real cluster of two nodes on loopback serves all these. The last tests take it apart."""

import ctypes
import dataclasses
import faulthandler
import os
import socket
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import assert_gone, descendants, error_text, fingerprint, needs_fork, one_pass, wait_until

import feedline as fl
from feedline.ray import Workers, pool, wire
from feedline.ray.local import LocalNode

pytestmark = [needs_fork, pytest.mark.filterwarnings("ignore:feedline:RuntimeWarning")]


def whereabouts(_=None):
    """The node, actor and process that this runs in. The template stands between the last two."""
    return os.environ["TEST_NODE"], psutil.Process().parent().ppid(), os.getpid()


def nodes_of(loader):
    return {node for node, _, _ in loader}


@dataclasses.dataclass
class Cluster:
    near: LocalNode
    far: LocalNode
    anchor: fl.Loader  # while it is open, each test's loader finds the seats and the actors ready

    def wait_for_both_nodes(self):
        wait_until(lambda: nodes_of(self.anchor) == {"near", "far"}, "workers on both nodes")

    def actor(self, node):
        self.wait_for_both_nodes()
        return wait_until(lambda: {pid for name, pid, _ in self.anchor if name == node}, "its actor").pop()


@pytest.fixture(scope="module")
def cluster():
    before = set(descendants())
    near = LocalNode(num_cpus=1, env_vars={"TEST_NODE": "near"})
    far = LocalNode(near, num_cpus=1, env_vars={"TEST_NODE": "far"}, resources={"spare": 1})
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {**near.variables, "RAY_ADDRESS": far.address}.items():
            patch.setenv(name, value)
        with fl.Loader(fl.source(range(8)).map(whereabouts), workers=Workers(2)) as anchor:
            (cluster := Cluster(near, far, anchor)).wait_for_both_nodes()
            family = set(descendants()) - before
            yield cluster
    far.close()
    near.close()
    assert_gone(family | set(descendants()) - before)


@dataclasses.dataclass
class Pair:
    image: np.ndarray
    name: str


def pipelines():
    table = np.random.default_rng(0).random((40, 6000))

    def augment(index):
        return {"pair": Pair(table[index] + np.random.rand(), f"#{index}"), "day": np.full(3000, index, "M8[D]")}

    def shard(number):
        return (np.full(5000, 100 * number + row) for row in range(20))

    samples = fl.source(range(40)).shuffle()
    return {
        "batches": samples.map(augment).batch(4),
        "many short tasks": fl.source(range(3000)).shuffle().random_map(lambda x, rng: x + rng.random(3)).batch(4),
        "regrouped": samples.map(lambda i: table[i]).filter(lambda row: row[0] < 0.8).batch(3).map(lambda x: x.T),
        "streams": fl.stream(shard, shards=[0, 1, 2]).map(lambda x: x * np.random.rand()).batch(7),
        "cached": fl.source(range(40)).map(lambda i: table[i] * 2).cache().shuffle().map(np.sqrt).batch(8),
    }


@pytest.mark.parametrize("name", pipelines())
def test_the_bytes_are_those_of_inline_loading(cluster, name):
    def epochs(workers):
        with fl.Loader(pipelines()[name], workers=workers, seed=3) as loader:
            return fingerprint([list(loader), list(loader)])

    assert epochs(Workers(2)) == epochs(0)


def test_batches_are_aligned_writable_and_the_users_to_keep(cluster):
    batches = one_pass(fl.source(range(64)).map(lambda x: (np.full(30_000, x), x)).batch(2), workers=Workers(2))
    for leaf in (leaf for batch in batches for leaf in batch):
        assert leaf.ctypes.data % 64 == 0
        leaf += 1
    assert [int(row.sum()) for images, _ in batches for row in images] == [30_000 * x for x in range(1, 65)]


def test_each_pass_sees_what_the_script_has_changed(cluster, monkeypatch):
    class Data:
        table, offset = np.zeros((5, 1 << 18)), 0  # a row is as large as a piece that is sent again

        def read(self, row):
            return self.table[row].sum() + self.offset, os.environ.get("TEST_FLAVOUR")

    data = Data()
    with fl.Loader(fl.source([*range(5)] * 4).map(data.read), workers=Workers(2)) as loader:
        for change in [
            lambda: None,
            lambda: data.table.__setitem__((3, -1), 7),
            lambda: setattr(data, "offset", 100),
            lambda: monkeypatch.setenv("TEST_FLAVOUR", "sour"),
            lambda: setattr(data, "table", np.ones((5, 1 << 19))),
            lambda: monkeypatch.delenv("TEST_FLAVOUR"),
        ]:
            change()
            assert list(loader) == [data.read(row) for row in range(5)] * 4


def test_a_users_exception_keeps_its_type_and_says_where(cluster):
    class BadRecordError(Exception):
        pass

    def parse(sample):
        if sample == 13:
            raise BadRecordError("no header")
        return sample

    with pytest.raises(BadRecordError, match="no header") as caught:
        one_pass(fl.source(range(20)).map(parse).batch(2), workers=Workers(2))
    assert "sample 13" in error_text(caught.value)
    assert 'raise BadRecordError("no header")' in error_text(caught.value)


def test_a_segfault_is_named_with_its_sample_signal_and_line(cluster):
    def decode(sample):
        if sample == 13:
            faulthandler._sigsegv()
        return sample

    with pytest.raises(fl.WorkerCrashError, match=r"(?s)SIGSEGV.*sample 13.*faulthandler._sigsegv\(\)") as caught:
        one_pass(fl.source(range(20)).map(decode).batch(4), workers=Workers(2))
    assert "SIGSEGV" in caught.value.how


def test_a_stall_that_holds_the_interpreter_lock_is_named_with_its_line(cluster):
    def decode(sample):
        while sample == 13:
            ctypes.PyDLL(None).sleep(1000)
        return sample

    with pytest.raises(fl.StallError, match=r"(?s)sample 13.*twice.*sleep\(1000\)"):
        one_pass(fl.source(range(20)).map(decode).batch(4), workers=Workers(2), timeout=0.7)


def test_tasks_behind_a_slow_one_go_to_another_worker_and_run_once(cluster, tmp_path):
    def visit(sample):
        with open(tmp_path / str(sample), "x"):
            wait_until(lambda: sample != 30 or len(list(tmp_path.iterdir())) == 60, "all the others", 30)
        return sample

    with fl.Loader(fl.source(range(60)).map(visit), workers=Workers(2)) as loader:
        assert list(loader) == list(range(60))


def test_more_workers_than_cpus_use_the_cpus_that_there_are_and_leave_on_close(cluster):
    places = one_pass(fl.source(range(200)).map(whereabouts), workers=Workers(50))
    processes = {pid for _, _, pid in places}
    assert len(processes) <= 2
    wait_until(lambda: not any(map(psutil.pid_exists, processes)), "the workers to end", 20)


def test_a_stream_may_tidy_up_when_its_loader_closes(cluster, tmp_path):
    def rows():
        try:
            yield from range(10**9)
        finally:
            (tmp_path / "closed").touch()

    with fl.Loader(fl.stream(rows), workers=Workers(1)) as loader:
        assert next(batches := iter(loader)) == 0
        assert next(batches) == 1
    wait_until((tmp_path / "closed").exists, "its `finally`", 20)


def test_nothing_listens_beyond_loopback_and_a_relay_wants_its_secret(cluster):
    listeners = {
        (process.pid, *connection.laddr)
        for process in descendants()
        for connection in (process.net_connections() if process.is_running() else ())
        if connection.status == psutil.CONN_LISTEN
    }
    assert {host for _, host, _ in listeners} <= {"127.0.0.1", "::ffff:127.0.0.1"}
    door = next(iter(pool.Pool.shared(pool.find_cluster(None), {"CPU": 1.0}).news.seats))
    with pytest.raises(ConnectionError, match="secret"):
        wire.dial(door._replace(secret=b"another job's"))
    with socket.create_connection(door[:2], 30) as stranger, stranger.makefile("rb") as replies:
        stranger.sendall(bytes(64))
        assert len(replies.read()) == 64  # its half of the handshake, and then it hangs up


def test_a_script_joins_with_its_own_ray_and_its_code_travels(cluster, tmp_path, start_script):
    files = {"shapes/__init__.py": "", "shapes/late.py": "def area(x):\n    return 6 // x", "config.py": "SCALE = 1"}
    for name, source in files.items():
        (tmp_path / "code" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "code" / name).write_text(source)
    script = start_script("""
        import os, shutil, sys, ray, feedline as fl
        ray.init(os.environ.pop("RAY_ADDRESS"), runtime_env={"env_vars": {"TEST_JOB": "mine"}})
        sys.path.append(os.path.abspath("code"))
        import config

        def work(x):
            if not config.SCALE > 1:
                return os.environ["TEST_NODE"], os.environ["TEST_JOB"], fl.__file__, os.getpid()
            from shapes.late import area
            return area(x) * config.SCALE

        workers = fl.ray.Workers(1, cpus=0, resources={"spare": 1})
        numbers = [1, 2]
        loader = fl.Loader(fl.source(numbers).map(work), workers=workers)
        print("first:", *list(loader)[0])
        shutil.rmtree("code")  # so that no node has it
        config.SCALE = 10
        print("second:", list(loader))
        numbers[0] = 0
        try:
            list(loader)
        except ZeroDivisionError as error:
            print("third:", "return 6 // x" in error.__notes__[0])
        input()
    """)
    node, job, package, pid = script.wait_for("first:").split()
    assert (node, job) == ("far", "mine")
    assert Path(package) != Path(fl.__file__)
    assert (script.wait_for("second:"), script.wait_for("third:")) == ("[60, 30]", "True")
    worker = psutil.Process(int(pid))
    on_the_node = [worker, *worker.parents()[:2]]
    script.process.kill()
    assert_gone([*on_the_node, *script.family])


def test_a_request_that_no_node_can_meet_is_an_error(cluster):
    with fl.Loader(fl.source([1]).map(abs), workers=Workers(1, resources={"unicorn": 1}, wait=0.5)) as loader:

        def message():
            with pytest.raises(fl.FeedlineError, match=r"no place for a worker for 0\.5 s") as caught:
                list(loader)
            return str(caught.value)

        wait_until(lambda: "no node has {'CPU': 1.0, 'unicorn': 1.0} free" in message(), "Ray to have started")


def check_replay(marker, victim):
    """Calls `victim` while a worker on the far node is in mid-task, and checks the whole pass."""

    def augment(sample):
        if sample >= 40 and os.environ.get("TEST_NODE") == "far" and not marker.exists():
            marker.touch()
            time.sleep(1000)
        if sample == 300 and "TEST_NODE" in os.environ:
            wait_until(marker.exists, "the far node to get there")
        return sample + np.random.rand(5000)

    pipeline = fl.source(range(400)).map(augment).batch(4)
    with fl.Loader(pipeline, workers=Workers(2), seed=0) as loader, pytest.warns(RuntimeWarning, match="was lost"):
        batches = iter(loader)
        first = next(batches)
        wait_until(marker.exists, "a worker on the far node to be in mid-task")
        victim()
        assert fingerprint([first, *batches]) == fingerprint(one_pass(pipeline, workers=0, seed=0))


def test_a_stream_whose_actor_is_killed_is_an_error_and_is_not_read_again(cluster, tmp_path):
    def messages():
        with open(tmp_path / "opened", "x"):
            os.kill(whereabouts()[1], 9)
            time.sleep(1000)
        yield 1

    with pytest.raises(fl.WorkerCrashError, match="can't be replayed"):
        one_pass(fl.stream(messages), workers=Workers(1))


def test_a_node_that_falls_silent_is_given_up(cluster, tmp_path, monkeypatch):
    actor = psutil.Process(cluster.actor("far"))
    monkeypatch.setattr(wire, "SILENCE", 3)
    try:
        check_replay(tmp_path / "reached", actor.suspend)
    finally:
        actor.resume()


def test_a_killed_actor_is_replayed_and_replaced(cluster, tmp_path):
    actor = psutil.Process(cluster.actor("far"))
    family = descendants(actor)
    check_replay(tmp_path / "reached", actor.kill)
    assert_gone(family)
    assert cluster.actor("far") != actor.pid


def test_a_killed_node_is_replayed_on_the_other(cluster, tmp_path):
    cluster.wait_for_both_nodes()
    check_replay(tmp_path / "reached", cluster.far.close)
    assert nodes_of(cluster.anchor) == {"near"}


def test_a_cluster_that_goes_away_is_an_error(cluster):
    with fl.Loader(fl.source(range(10)).repeat().map(abs), workers=Workers(1, wait=2)) as loader:
        batches = iter(loader)
        next(batches)
        cluster.near.close()
        with pytest.raises(fl.FeedlineError, match=r"the Ray cluster at 127\.0\.0\.1"):
            for _ in batches:
                pass
