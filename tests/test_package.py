import ast
import graphlib
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
SOURCE = ROOT / "src"
# Each part may import only those in earlier layers.
LAYERS = [
    {"errors", "tensors", "linux", "arguments", "shortages"},
    {"introspection"},
    {"data", "order"},
    {"randomness"},
    {"pickling"},
    {"ipc"},
    {"snapshot"},
    {"tasks"},
    {"ops"},
    {"plan"},
    {"sources", "caching", "workers"},
    {"engine"},
    {"lookahead", "looking", "writing", "image", "ray"},
    {"torch", "tensorflow", "jax"},
    {"keras"},
    {"__init__"},
    {"cli", "demo"},
    {"__main__"},
]


def imports():
    """For each module, those of the package that it imports, other than for type checking."""
    paths = {".".join(path.relative_to(SOURCE).with_suffix("").parts): path for path in SOURCE.rglob("*.py")}
    graph = {}
    for module, path in paths.items():
        tree = ast.parse(path.read_text(encoding="utf-8"))
        tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING")]
        graph[module] = set()
        for node in ast.walk(tree):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                homes = [home for each in (name, name.rpartition(".")[0]) for home in (each, f"{each}.__init__")]
                graph[module].update([home for home in homes if home in paths][:1])
    return graph


def test_importing_it_imports_no_framework(run_script):
    script = run_script("""
        import sys
        before = set(sys.modules)
        from feedline import *
        print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
    """)
    assert {name for name in script.stdout.split() if "cython" not in name} == {
        "feedline",
        "numpy",
        "cloudpickle",
        "xxhash",
    }


def test_imports_point_one_way():
    graph, layer = imports(), {part: number for number, parts in enumerate(LAYERS) for part in parts}
    pairs = {(module.split(".")[1], other.split(".")[1]) for module, others in graph.items() for other in others}
    assert ("engine", "workers") in pairs
    assert {(part, other) for part, other in pairs if part != other and layer[other] >= layer[part]} == set()
    graphlib.TopologicalSorter(graph).prepare()  # raises if modules import each other in a ring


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
