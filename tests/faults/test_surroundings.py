"""Promise 2: a loader works wherever Python does, and beside the libraries that break forked workers."""

import json
import textwrap

import pytest
from support import Script, needs_fork

PROGRAM = """
import dataclasses, feedline as fl
print("began")
@dataclasses.dataclass
class Sample:
    x: int

def main():
    print(list(fl.Loader(fl.source(range(3)).map(lambda x: Sample(x * x)), workers=2)))

"""
PRINTED = "began\n[Sample(x=0), Sample(x=1), Sample(x=4)]\n"


@pytest.mark.parametrize(
    "how",
    [["-c", PROGRAM + "main()"], ["-m", "script"], ["-c", "import script"], ["-OO", "-W", "error", "script.py"]],
    ids=["-c", "-m", "during an import", "with flags"],
)
def test_the_program_runs_once_however_it_was_started(run_script, how):
    script = run_script(PROGRAM + "main()", how=how)
    assert (script.stdout, script.stderr) == (PRINTED, "")


def test_a_program_read_from_standard_input(start_script):
    script = start_script("", how=["-"])
    script.tell(PROGRAM + "main()")
    assert script.finish().stdout == PRINTED


def test_in_a_thread_that_outlives_the_main_one(run_script):
    source = "import threading\nthreading.Thread(target=lambda: threading.main_thread().join() or main()).start()"
    script = run_script(PROGRAM + source)
    assert (script.stdout, script.stderr) == (PRINTED, "")


def test_workers_outlive_the_thread_that_started_them(run_script):
    script = run_script("""
        import os, threading, time, feedline as fl
        loader = fl.Loader(fl.source(range(4)).map(lambda x: os.getpid()), workers=1)
        first = []
        thread = threading.Thread(target=lambda: first.extend(loader))
        thread.start()
        thread.join()
        time.sleep(0.1)
        print(list(loader) == first)
    """)
    assert (script.stdout, script.stderr) == ("True\n", "")


def test_loaders_on_many_threads_at_once(run_script):
    script = run_script("""
        import concurrent.futures, feedline as fl
        def total(factor):
            with fl.Loader(fl.source(range(50)).map(lambda x: x * factor), workers=1) as loader:
                return sum(loader) + sum(loader)
        print(list(concurrent.futures.ThreadPoolExecutor(3).map(total, range(6))))
    """)
    assert (script.stdout, script.stderr) == (f"{[2450 * factor for factor in range(6)]}\n", "")


def test_in_a_daemonic_process(run_script):
    script = run_script("""
        import multiprocessing, feedline as fl
        def square(x):
            return x * x
        def train():
            print(list(fl.Loader(fl.source(range(4)).map(square), workers=2)), flush=True)
        if __name__ == "__main__":
            process = multiprocessing.get_context("spawn").Process(target=train, daemon=True)
            process.start()
            process.join()
    """)
    assert (script.stdout, script.stderr) == ("[0, 1, 4, 9]\n", "")


def test_in_a_notebook_whose_cells_are_run_again(run_script, tmp_path):
    pytest.importorskip("IPython")
    source = """
        from IPython.core.interactiveshell import InteractiveShell
        for cell in [
            "import feedline as fl",
            "class Sample:\\n    def __init__(self, x): self.x = x + 1",
            "loader = fl.Loader(fl.source(range(3)).map(lambda x: Sample(x)), workers=2)",
            "print([sample.x for sample in loader if type(sample) is Sample])",
            "class Sample:\\n    def __init__(self, x): self.x = x + 10",
            "print([sample.x for sample in loader if type(sample) is Sample])",
            "class Sample:\\n    def __init__(self, x): self.x = 1 // x",
            "try: list(loader)\\nexcept ZeroDivisionError as error: print('self.x = 1 // x' in error.__notes__[0])",
        ]:
            InteractiveShell.instance().run_cell(cell).raise_error()
    """
    assert run_script(source, env={"IPYTHONDIR": str(tmp_path)}).stdout == "[1, 2, 3]\n[10, 11, 12]\nTrue\n"


@needs_fork
@pytest.mark.parametrize("child", ["pass", "loader.close()", "assert total(loader) == 4950", "del loader, iterator"])
def test_a_fork_leaves_the_parents_workers_and_batches_alone(run_script, child):
    script = run_script(f"""
        import os, sys, warnings, numpy as np, feedline as fl
        warnings.simplefilter("ignore", DeprecationWarning)
        def total(batches):
            return sum(int(rows[:, -1].sum()) for rows, _ in batches)

        loader = fl.Loader(fl.source(range(100)).map(lambda x: (np.full(9000, x), os.getpid())).batch(4), workers=1)
        iterator = iter(loader)
        first = next(iterator)
        if not os.fork():
            {child}
            sys.exit()
        assert os.wait()[1] == 0
        batches = [first, *iterator, *loader]
        print(total(batches), len({{pids[0] for _, pids in batches}}))
    """)
    assert (script.stdout, script.stderr) == ("9900 1\n", "")


@needs_fork
def test_a_batch_handed_to_a_fork_stays_intact_there(run_script):
    script = run_script("""
        import os, warnings, numpy as np, feedline as fl
        warnings.simplefilter("ignore", DeprecationWarning)
        iterator = iter(fl.Loader(fl.source(range(1000)).map(lambda x: np.full(50_000, x)).batch(4), workers=1))
        batch = next(iterator)
        wait, go = os.pipe()
        if not os.fork():
            os.read(wait, 1)
            print(batch[:, 0].tolist(), flush=True)
            os._exit(0)
        for batch in iterator:
            pass
        os.write(go, b"!")
        os.wait()
    """)
    assert script.stdout == "[0, 1, 2, 3]\n"


def test_the_users_code_may_print_start_programs_and_run_a_loader_of_its_own(run_script):
    script = run_script("""
        import subprocess, sys, feedline as fl
        def load(x):
            print("loading", x)
            told = int(subprocess.check_output([sys.executable, "-c", f"print({x})"]))
            return told, list(fl.Loader(fl.source(range(x)).map(lambda y: y * x), workers=1))
        print(list(fl.Loader(fl.source([3]).map(load), workers=1)))
    """)
    assert (script.stdout, script.stderr) == ("loading 3\n[(3, [0, 3, 6])]\n", "")


def test_a_store_client_that_has_been_used_in_the_parent(run_script, tmp_path):
    """Such clients keep a background thread and a connection, neither of which survives a fork."""
    client = """
        import concurrent.futures, http.client
        PORT = None
        _pool, _connections = concurrent.futures.ThreadPoolExecutor(1), []
        def _get(key):
            if not _connections:
                _connections.append(http.client.HTTPConnection("127.0.0.1", PORT))
            _connections[0].request("GET", f"/{key}")
            return _connections[0].getresponse().read()
        def get(key):
            return _pool.submit(_get, key).result()
    """
    (tmp_path / "store.py").write_text(textwrap.dedent(client))
    script = run_script("""
        import http.server, threading, feedline as fl, store
        class Echo(http.server.BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            def do_GET(self):
                head = f"HTTP/1.1 200 OK\\r\\nContent-Length: {len(self.path)}\\r\\n\\r\\n"
                self.wfile.write((head + self.path).encode())
        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Echo)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        store.PORT = server.server_port
        expected = [store.get(key) for key in range(40)]
        print(list(fl.Loader(fl.source(range(40)).map(store.get), workers=2)) == expected, expected[7])
    """)
    assert script.stdout == "True b'/7'\n"


def test_opencv_and_blas_after_use_in_the_parent(run_script):
    pytest.importorskip("cv2")
    script = run_script("""
        import cv2, numpy as np, feedline as fl
        def load(x):
            image = cv2.GaussianBlur(np.full((900, 900), x, np.uint8), (9, 9), 2)
            matrix = cv2.resize(image, (300, 300)).astype(float)
            return float((matrix @ matrix)[0, 0])
        cv2.setNumThreads(4)
        expected = [load(x) for x in range(4)]
        print(list(fl.Loader(fl.source(range(4)).map(load), workers=2)) == expected, expected[2])
    """)
    assert script.stdout == "True 1200.0\n"


@pytest.fixture(scope="module")
def with_torch(tmp_path_factory):
    """One script makes all the observations, as importing torch is slow."""
    pytest.importorskip("torch")
    source = """
        import json, torch, feedline as fl
        class Unsharded(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(range(50))
        def multiply(x):
            matrix = torch.full((300, 300), float(x))
            return (matrix @ matrix)[0, 0].item()
        def draws(workers):
            own = torch.Generator()
            pipeline = fl.source(range(12)).map(lambda x: torch.cat([torch.rand(1), torch.rand(1, generator=own)]))
            loader = fl.Loader(pipeline.batch(3), workers=workers, seed=0)
            return torch.cat([*loader, *loader]).flatten().tolist()

        torch.set_num_threads(4)
        seen = {"parent": [multiply(x) for x in range(4)]}
        loader = fl.Loader(fl.source(range(4)).map(multiply), workers=2)
        seen["workers"] = list(loader)
        seen["items"] = list(fl.Loader(fl.stream(Unsharded().__iter__), workers=2))
        before = torch.get_rng_state()
        seen["draws"] = draws(0), draws(2)
        seen["state kept"] = torch.equal(before, torch.get_rng_state())
        huge = torch.arange(4_000_000).reshape(-1, 4)
        views = list(fl.Loader(fl.source(range(3)).map(lambda x: huge[x]), workers=1))
        seen["views"] = [(view.tolist(), view.untyped_storage().nbytes()) for view in views]
        print(json.dumps(seen))
    """
    script = Script(tmp_path_factory.mktemp("torch"), source)
    try:
        return json.loads(script.finish(deadline=100).stdout)
    finally:
        script.kill()


def test_torch_ops_after_use_in_the_parent(with_torch):
    assert with_torch["workers"] == with_torch["parent"] == [0, 300, 1200, 2700]


def test_an_iterable_dataset_that_does_not_shard_itself_gives_each_item_once(with_torch):
    assert with_torch["items"] == list(range(50))


def test_torchs_generators_are_reseeded(with_torch):
    inline, parallel = with_torch["draws"]
    assert inline == parallel and len(set(inline)) == 48
    assert with_torch["state kept"]


def test_only_the_view_of_a_huge_tensor_travels(with_torch):
    assert with_torch["views"] == [[list(range(4 * x, 4 * x + 4)), 32] for x in range(3)]
