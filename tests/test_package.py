import ast
import graphlib
import re
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
SOURCE = ROOT / "src"
# Each part may import only those in earlier layers.
LAYERS = [
    {"errors", "tensors", "linux", "arguments", "shortages", "bars", "checksums"},
    {"introspection", "frameworks"},
    {"data", "order"},
    {"randomness"},
    {"pickling"},
    {"ipc"},
    {"snapshot"},
    {"tasks"},
    {"ops"},
    {"plan"},
    {"sources", "caching", "workers"},
    {"engine", "media"},
    {"lookahead", "looking", "writing", "audio", "image", "ray"},
    {"torch", "tf_data", "jax", "video"},
    {"keras"},
    {"tensorflow"},
    {"__init__"},
    {"cli", "demo"},
    {"__main__"},
]
# The adapters and the commands reach the parts behind the engine only through the names in `feedline.engine`.
FRONTS = {"torch", "tf_data", "keras", "tensorflow", "jax", "lookahead", "cli"}
BEHIND_THE_ENGINE = {"engine", "plan", "ops", "tasks", "sources", "caching", "workers", "snapshot", "ipc", "ray"}
FRAMEWORKS = ("torch", "tensorflow", "keras", "tf_keras", "jax", "jaxlib")
PIPELINE_INTERNALS = {"_traits", "_outline", "_operator", "_then"}


def sources():
    paths = {".".join(path.relative_to(SOURCE).with_suffix("").parts): path for path in SOURCE.rglob("*.py")}
    return {module: ast.parse(path.read_text(encoding="utf-8")) for module, path in paths.items()}


def names_imported(tree, in_any_way):
    """`in_any_way` counts imports for type checking too, and strings that `importlib` could be given."""
    for statement in tree.body:
        if not in_any_way and ast.unparse(statement).startswith("if TYPE_CHECKING"):
            continue
        for node in ast.walk(statement):
            if isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif in_any_way and isinstance(node, ast.Constant) and re.fullmatch(r"feedline\.[\w.]+", str(node.value)):
                yield node.value.rstrip(".")


def imports(in_any_way=False):
    """For each module, those of the package that it imports."""
    trees, graph = sources(), {}
    for module, tree in trees.items():
        graph[module] = set()
        for name in names_imported(tree, in_any_way):
            homes = [home for each in (name, name.rpartition(".")[0]) for home in (each, f"{each}.__init__")]
            graph[module].update([home for home in homes if home in trees][:1])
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


def test_adapters_and_commands_use_only_the_engines_interface():
    layer = {part: number for number, parts in enumerate(LAYERS) for part in parts}
    pairs = {
        (module, other)
        for module, others in imports(in_any_way=True).items()
        for other in others
        if module.split(".")[1] in FRONTS and module.split(".")[1] != other.split(".")[1]
        if ".special_cases" not in module  # they are the core's own callees, and have a test of their own
    }
    assert ("feedline.torch.loader", "feedline.engine.__init__") in pairs
    behind = [pair for pair in pairs if pair[1].split(".")[1] in BEHIND_THE_ENGINE]
    assert [pair for pair in behind if pair[1] != "feedline.engine.__init__"] == []
    assert [pair for pair in pairs if layer[pair[1].split(".")[1]] >= layer[pair[0].split(".")[1]]] == []
    for module, tree in sources().items():
        if module.split(".")[1] in FRONTS:
            attributes = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
            assert not attributes & PIPELINE_INTERNALS, module


def test_only_adapters_know_the_frameworks():
    """Elsewhere no framework is imported or looked up by its name. `frameworks.py` says what to do instead."""
    found = set()
    for module, tree in sources().items():
        if module.split(".")[1] in {*FRONTS, "__init__", "frameworks", "tensors"}:
            continue
        calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
        seeds = {argument for call in calls if ast.unparse(call.func) == "derive" for argument in call.args}
        strings = [node.value for node in set(ast.walk(tree)) - seeds if isinstance(node, ast.Constant)]
        for name in [*names_imported(tree, in_any_way=True), *map(str, strings)]:
            if re.fullmatch(r"[\w.]+", name) and name.partition(".")[0] in FRAMEWORKS:
                found.add((module, name))
    assert found == {("feedline.plan.pipeline", "torch.utils.data.")}  # to tell a user of torch's loader what to write


def test_special_cases_load_with_their_framework_and_bring_nothing_else(run_script):
    script = run_script("""
        import sys, types
        import feedline.workers.serve
        from feedline import frameworks

        before = set(sys.modules)
        assert frameworks.imported() == ()
        for package in frameworks.ADAPTERS:
            sys.modules[package] = types.ModuleType(package)
            assert package not in [each.package for each in frameworks.imported()]  # it is only of that name
            sys.modules[package].__version__ = "1"
            assert frameworks.imported()[-1].package == package
        print(*set(sys.modules) - before - set(frameworks.ADAPTERS))
    """)
    adapters = {f"feedline.{name}" for name in ("torch", "jax", "tensorflow", "keras")}
    assert {name for name in script.stdout.split() if ".special_cases" not in name} == adapters


def test_a_thread_finds_a_framework_that_another_is_just_loading(run_script):
    run_script("""
        import sys, threading, types
        from feedline import frameworks

        def ask_meanwhile(frame, event, function):
            if event == "c_return" and frame.f_code is frameworks.load.__code__ and function.__name__ == "setdefault":
                other = threading.Thread(target=lambda: seen.extend(frameworks.imported()))
                other.start()
                other.join()

        seen, sys.modules["jax"] = [], types.ModuleType("jax")
        sys.modules["jax"].__version__ = "1"
        sys.setprofile(ask_meanwhile)
        assert list(frameworks.imported()) == seen != []
    """)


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
    assert "512 photographs, cropped to 224x224 in batches of 32" in script.stdout
    assert len(re.findall(r"plain loop [\d,]+, feedline [\d,]+ \([\d.]+x\)", script.stdout)) == 3
