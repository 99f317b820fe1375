import ast
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MAY_IMPORT = {
    "pipeline": set(),
    "transport": set(),
    "sources": {"pipeline"},
    "caching": {"pipeline", "transport"},
    "workers": {"pipeline", "transport"},
    "engine": {"pipeline", "transport", "caching", "workers"},
}


def test_importing_it_imports_no_framework(run_script):
    script = run_script("""
        import sys
        before = set(sys.modules)
        from feedline import *
        print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
    """)
    assert {name for name in script.stdout.split() if "cython" not in name} == {"feedline", "numpy", "cloudpickle"}


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_point_one_way(layer):
    imported = set()
    for path in (ROOT / "src" / "feedline" / layer).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("feedline"):
                imported |= {f"{node.module}.{alias.name}".split(".")[1] for alias in node.names}
    assert imported - {layer, "errors", "tensors", "linux"} <= MAY_IMPORT[layer]


def test_the_built_wheel_runs_the_demo_outside_the_checkout(tmp_path, run_script):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site-packages")
    script = run_script(
        "import feedline.demo; print(feedline.__file__); feedline.demo.main()",
        env={"PYTHONPATH": str(tmp_path / "site-packages")},
    )
    assert (tmp_path / "site-packages" / "feedline" / "py.typed").exists()
    assert script.stdout.startswith(str(tmp_path))
    assert script.stdout.count("512 images in batches of (32, 224, 224, 3)") == 3
