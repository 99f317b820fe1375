"""A real Jupyter kernel, on loopback."""

import sys

import psutil
import pytest
from support import PATIENCE, assert_gone, descendants

manager = pytest.importorskip("jupyter_client.manager")


def test_a_class_defined_and_then_redefined_in_cells(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    kernel = manager.KernelManager(ip="127.0.0.1")
    kernel.kernel_spec.argv[0] = sys.executable
    kernel.start_kernel(cwd=tmp_path)
    client = kernel.client()

    def run(cell):
        shown = []
        client.execute_interactive(cell, timeout=PATIENCE, output_hook=lambda message: shown.append(message["content"]))
        return "".join(part.get("text", "") + "".join(part.get("traceback", ())) for part in shown)

    dataset = "class Data:\n    def __len__(self): return 3\n    def __getitem__(self, i): return Item({})"
    show = "print([item.x for item in loader if type(item) is Item])"
    try:
        client.start_channels()
        client.wait_for_ready(PATIENCE)
        run("import dataclasses, feedline as fl\n@dataclasses.dataclass\nclass Item:\n    x: int")
        run(dataset.format("i") + "\nloader = fl.Loader(fl.source(Data()), workers=2)")
        assert run(show) == "[0, 1, 2]\n"
        run("class Item:\n    def __init__(self, x): self.x = -x")
        assert run(show) == "[0, -1, -2]\n"
        run(dataset.format("6 // i") + "\nloader = fl.Loader(fl.source(Data()), workers=2)")
        report = run(show)
        assert "ZeroDivisionError" in report and "sample 0" in report and "return Item(6 // i)" in report
        workers = descendants(psutil.Process(kernel.provisioner.pid))
        assert workers
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    assert_gone(workers)
