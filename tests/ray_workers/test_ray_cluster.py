"""One real cluster of two nodes on loopback serves all these. The last tests take it apart.

It is a strict one: it uses TLS and fixed ports, and its far node has only the packages that the manual asks for.
"""

import contextlib
import ctypes
import dataclasses
import faulthandler
import importlib.metadata
import importlib.util
import json
import multiprocessing
import os
import shutil
import socket
import ssl
import subprocess
import sys
import time
import venv
from pathlib import Path

import numpy as np
import psutil
import pytest
from packaging.requirements import Requirement
from support import assert_gone, descendants, error_text, fingerprint, needs_fork, one_pass, wait_until

import feedline as fl
from feedline.ray import Workers, pool
from feedline.ray.local import LocalNode

pytestmark = [needs_fork, pytest.mark.filterwarnings("ignore:feedline:RuntimeWarning")]


def whereabouts(_=None):
    """The node, actor and process that this runs in. The spawner stands between the last two."""
    return os.environ["TEST_NODE"], psutil.Process().parent().ppid(), os.getpid()


def nodes_of(loader):
    return {node for node, _, _ in loader}


@dataclasses.dataclass
class Cluster:
    near: LocalNode
    far: LocalNode
    ports: range
    anchor: fl.Loader  # while it is open, each test's loader finds the seats and the actors ready

    def wait_for_both_nodes(self):
        wait_until(lambda: nodes_of(self.anchor) == {"near", "far"}, "workers on both nodes")

    def actor(self, node):
        self.wait_for_both_nodes()
        return wait_until(lambda: {pid for name, pid, _ in self.anchor if name == node}, "its actor").pop()


def tls_variables(folder):
    """Ray's settings for TLS, with a new self-signed certificate."""
    if not shutil.which("openssl"):
        pytest.skip("making a certificate takes the openssl command")
    key, certificate = str(folder / "key.pem"), str(folder / "certificate.pem")
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=test -days 1"
    names = "subjectAltName=IP:127.0.0.1,DNS:localhost"
    subprocess.run([*command.split(), "-addext", names, "-keyout", key, "-out", certificate], check=True)
    files = {"RAY_TLS_SERVER_KEY": key, "RAY_TLS_SERVER_CERT": certificate, "RAY_TLS_CA_CERT": certificate}
    return {"RAY_USE_TLS": "1", **files}


def free_ports(count):
    """Below those that the system hands out by itself, so that they stay free."""
    for first in range(20_000 + os.getpid() % 50 * count, 32_000, count):
        try:
            for port in range(first, first + count):
                socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return range(first, first + count)
    raise AssertionError("no range of ports is free")


def port_options(ports):
    services = "node_manager object_manager runtime_env_agent metrics_agent metrics_export dashboard_agent_listen"
    options = {f"{service}_port": port for service, port in zip(services.split(), ports)}
    return {**options, "min_worker_port": ports[len(options)], "max_worker_port": ports[-1]}


def link_packages(folder, *names):
    """Fills a folder with links to these installed packages, and to those that they require."""
    folder.mkdir(exist_ok=True)
    names = list(names)
    for name in names:
        distribution = importlib.metadata.distribution(name)
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (folder / top).exists():
                (folder / top).symlink_to(distribution.locate_file(top))
        for requirement in map(Requirement, distribution.requires or ()):
            if requirement.name not in names and (not requirement.marker or requirement.marker.evaluate({"extra": ""})):
                names.append(requirement.name)
    return str(folder)


def bare_node(head, folder, env_vars, **options):
    """A node whose Python has only Ray and NumPy. Just the process that launches it can import feedline."""
    venv.create(folder / "venv", symlinks=True)
    python = folder / "venv" / "bin" / "python"
    packages = link_packages(next(folder.glob("venv/lib/*/site-packages")), "ray", "numpy")
    (launcher := folder / "launcher").mkdir()
    for name in ("feedline", "cloudpickle", "xxhash"):
        (launcher / name).symlink_to(Path(importlib.util.find_spec(name).origin).parent)
    standard_library = [entry for entry in sys.path if entry.startswith(sys.base_prefix) and "-packages" not in entry]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "executable", str(python))
        patch.setattr(sys, "path", [*standard_library, packages, str(launcher)])
        return LocalNode(head, env_vars={**env_vars, "PYTHONPATH": ""}, **options)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    before, folder, ports = set(descendants()), tmp_path_factory.mktemp("cluster"), free_ports(61)
    with contextlib.ExitStack() as stack:
        near = LocalNode(
            variables=tls_variables(folder),
            num_cpus=1,
            env_vars={"TEST_NODE": "near"},
            gcs_server_port=ports[0],
            **port_options(ports[1:31]),
        )
        stack.callback(near.close)
        variables = {"TEST_NODE": "far", "AWS_ROLE_ARN": "the node's"}
        far = bare_node(near, folder, variables, num_cpus=1, resources={"spare": 1}, **port_options(ports[31:]))
        stack.callback(far.close)
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name, value in {**near.variables, "RAY_ADDRESS": far.address}.items():
            patch.setenv(name, value)
        # Workers import this file, so the job brings what that imports, in the way of `ray job submit`.
        ours = link_packages(folder / "site-packages", "pytest", "psutil")
        patch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", json.dumps({"runtime_env": {"env_vars": {"PYTHONPATH": ours}}}))
        anchor = stack.enter_context(fl.Loader(fl.source(range(8)).map(whereabouts), workers=Workers(2)))
        (cluster := Cluster(near, far, ports, anchor)).wait_for_both_nodes()
        family = set(descendants()) - before
        yield cluster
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


def test_the_nodes_write_the_shards(cluster, tmp_path):
    pipeline = fl.source(range(40)).map(lambda x: (np.full(x, x), os.environ["TEST_NODE"]))
    written = pipeline.write(tmp_path, "tar", shard_size=4, workers=Workers(2), progress=False)
    arrays, nodes = zip(*one_pass(written, workers=0))
    assert fingerprint(arrays) == fingerprint(tuple(np.full(x, x) for x in range(40)))
    assert set(nodes) <= {"near", "far"}


def test_batches_are_aligned_writable_and_the_users_to_keep(cluster):
    batches = one_pass(fl.source(range(64)).map(lambda x: (np.full(30_000, x), x)).batch(2), workers=Workers(2))
    for leaf in (leaf for batch in batches for leaf in batch):
        assert leaf.ctypes.data % 64 == 0
        leaf += 1
    assert [int(row.sum()) for images, _ in batches for row in images] == [30_000 * x for x in range(1, 65)]


def test_each_pass_sees_what_the_script_has_changed(cluster):
    class Data:
        table, offset = np.zeros((5, 1 << 18)), 0  # a row is as large as a piece that is sent again

        def read(self, row):
            return self.table[row].sum() + self.offset

    data = Data()
    with fl.Loader(fl.source([*range(5)] * 4).map(data.read), workers=Workers(2)) as loader:
        for change in [
            lambda: None,
            lambda: data.table.__setitem__((3, -1), 7),
            lambda: setattr(data, "offset", 100),
            lambda: setattr(data, "table", np.ones((5, 1 << 19))),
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
    places = one_pass(fl.source(range(200)).map(lambda _: os.getpid()), workers=Workers(50))
    processes = set(places)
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


def on_each_node(function):
    """What a function returns on each of the two nodes."""
    pipeline = fl.source(range(8)).map(lambda _: (os.environ["TEST_NODE"], function()))
    with fl.Loader(pipeline, workers=Workers(2)) as loader:
        return wait_until(lambda: len(found := dict(list(loader))) == 2 and found, "workers on both nodes")


def test_only_the_ports_that_ray_was_given_are_open(cluster):
    listeners = set()
    for process in [psutil.Process(), *descendants()]:
        with contextlib.suppress(psutil.NoSuchProcess):
            listeners |= {each.laddr for each in process.net_connections() if each.status == psutil.CONN_LISTEN}
    assert {host.removeprefix("::ffff:") for host, _ in listeners} == {"127.0.0.1"}
    assert {port for _, port in listeners} - set(cluster.ports) == set()


def test_the_cluster_really_speaks_tls(cluster):
    context = ssl.create_default_context(cafile=os.environ["RAY_TLS_CA_CERT"])
    context.load_cert_chain(os.environ["RAY_TLS_SERVER_CERT"], os.environ["RAY_TLS_SERVER_KEY"])
    context.set_alpn_protocols(["h2"])
    [listener] = [each for each in psutil.Process(cluster.actor("far")).net_connections() if not each.raddr]
    with context.wrap_socket(socket.socket(), server_hostname="127.0.0.1") as connection:
        connection.settimeout(30)
        connection.connect(("127.0.0.1", listener.laddr.port))
        assert connection.version().startswith("TLS")


def test_a_node_needs_only_ray_and_numpy_and_its_own_xxhash_comes_first(cluster):
    def origins():
        specs = map(importlib.util.find_spec, ("feedline", "cloudpickle", "xxhash", "tqdm"))
        return [spec and ("sent" if "py_modules_files" in spec.origin else "installed") for spec in specs]

    assert on_each_node(origins) == {
        "far": ["sent", "sent", "sent", None],
        "near": ["sent", "sent", "installed", "installed"],
    }


def test_a_node_keeps_its_variables_and_gets_none_of_the_trainers(cluster, monkeypatch):
    monkeypatch.setenv("AWS_ROLE_ARN", "the trainer's")
    monkeypatch.setenv("TEST_SECRET", "the trainer's")
    found = on_each_node(lambda: dict(os.environ))
    assert found["far"]["AWS_ROLE_ARN"] == "the node's"
    assert "the trainer's" not in [*found["far"].values(), *found["near"].values()]


@pytest.mark.parametrize("kind", ["Value", "Queue", "Lock", "Event", "Array"])
def test_a_multiprocessing_object_is_refused_by_name(cluster, kind):
    arguments = {"Value": ["i"], "Array": ["i", 3]}.get(kind, [])
    counter = getattr(multiprocessing, kind)(*arguments)
    with pytest.raises(fl.ShippingError, match=r"(?s)counter.*shared between the processes of this machine"):
        one_pass(fl.source(range(4)).map(lambda x: counter and x), workers=Workers(1))


def test_a_snapshot_and_batches_that_take_many_calls_arrive_whole(cluster):
    table = np.arange(6 << 20).reshape(3, -1)  # 48 MB
    rows = one_pass(fl.source([2, 0, 1]).map(lambda row: table[row] + 1), workers=Workers(2))
    assert np.array_equal(rows, table[[2, 0, 1]] + 1)


def test_a_script_joins_with_its_own_ray_and_its_code_travels(cluster, tmp_path, start_script):
    files = {"shapes/__init__.py": "", "shapes/late.py": "def area(x):\n    return 6 // x", "config.py": "SCALE = 1"}
    for name, source in files.items():
        (tmp_path / "code" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "code" / name).write_text(source)
    script = start_script("""
        import os, shutil, sys, ray, feedline as fl
        del os.environ["RAY_JOB_CONFIG_JSON_ENV_VAR"]  # so that the far node has nothing but Ray and NumPy
        os.environ["TEST_SECRET"] = "set before Ray starts"
        ray.init(os.environ.pop("RAY_ADDRESS"), runtime_env={"env_vars": {"TEST_JOB": "mine"}})
        sys.path.append(os.path.abspath("code"))
        import config

        def work(x):
            if not config.SCALE > 1:
                variables = map(os.environ.get, ["TEST_NODE", "TEST_JOB", "TEST_MORE", "TEST_SECRET"])
                return *variables, fl.__file__, os.getpid()
            from shapes.late import area
            return area(x) * config.SCALE

        workers = fl.ray.Workers(1, cpus=0, resources={"spare": 1}, runtime_env={"env_vars": {"TEST_MORE": "too"}})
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
    *variables, package, pid = script.wait_for("first:").split()
    assert variables == ["far", "mine", "too", "None"]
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


def check_replay(marker, victim, warning="was lost"):
    """Calls `victim` while a worker on the far node is in mid-task, and checks the whole pass.

    That worker makes `marker`, a link whose target is its process id.
    """

    def augment(sample):
        if sample >= 40 and os.environ.get("TEST_NODE") == "far" and not marker.is_symlink():
            marker.symlink_to(f"/{os.getpid()}")
            time.sleep(1000)
        if sample == 300 and "TEST_NODE" in os.environ:
            wait_until(marker.is_symlink, "the far node to get there")
        return sample + np.random.rand(5000)

    pipeline = fl.source(range(400)).map(augment).batch(4)
    with fl.Loader(pipeline, workers=Workers(2), seed=0) as loader, pytest.warns(RuntimeWarning, match=warning):
        batches = iter(loader)
        first = next(batches)
        wait_until(marker.is_symlink, "a worker on the far node to be in mid-task")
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


def test_a_killed_worker_is_replayed(cluster, tmp_path):
    cluster.wait_for_both_nodes()
    marker = tmp_path / "reached"
    check_replay(marker, lambda: os.kill(int(marker.readlink().name), 9), "SIGKILL")


def test_a_node_that_falls_silent_is_given_up(cluster, tmp_path, monkeypatch):
    actor = psutil.Process(cluster.actor("far"))
    monkeypatch.setattr(pool, "SILENCE_SECONDS", 2.5)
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


def test_a_broker_or_a_cluster_that_goes_away_is_an_error(cluster):
    with fl.Loader(fl.source(range(10)).repeat().map(abs), workers=Workers(1)) as loader:
        next(batches := iter(loader))
        [broker] = [child for child in psutil.Process().children() if "ray.broker" in " ".join(child.cmdline())]
        broker.kill()
        with pytest.raises(fl.FeedlineError, match="the connection to the cluster was lost"):
            list(batches)
        assert next(iter(loader)) == 0  # the next pass starts another

        with fl.Loader(fl.source(range(10)).repeat().map(abs), workers=Workers(1, wait=1)) as impatient:
            next(batches := iter(impatient))
            cluster.near.close()
            with pytest.raises(fl.FeedlineError, match=r"the Ray cluster at 127\.0\.0\.1"):
                list(batches)
