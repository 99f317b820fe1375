import json

import pytest

SCRIPT = """
    import argparse, dataclasses
    import feedline as fl

    parser = argparse.ArgumentParser()
    parser.add_argument("--count", type=int, default=3)
    count = parser.parse_args().count

    @dataclasses.dataclass
    class Numbers:
        count: int

        def __len__(self):
            return self.count

        def __getitem__(self, index):
            return 1 // (index - 2)

    class Lines:
        def __iter__(self):
            return iter([1.0, float("nan")])

    dataset, lines, rate = Numbers(count), Lines(), 0.1
    loader = fl.Loader(fl.source(dataset).shuffle().shard(tail="drop").batch(2), seed=1, workers=1)
    steps = len(loader)

    def make():
        return loader

    if __name__ == "__main__":
        raise SystemExit("it trained")
"""


def test_a_script_gets_its_own_arguments_and_needs_no_job(check):
    report = check(SCRIPT, "--", "--count", "5", name="make")
    assert (report["found"], report["samples"], report["repeats"]) == ({"error": [2]}, 5, True)


def test_an_iterable_dataset(check):
    assert check(SCRIPT, "--once", name="lines")["found"] == {"nonfinite": [1]}


@pytest.mark.parametrize("target", ["project/train.py:pipeline", "project.train:pipeline"])
def test_a_file_imports_its_siblings_and_a_module_its_package(cli, tmp_path, target):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "helpers.py").write_text("def invert(x): return 1 // x")
    home = "helpers" if ".py" in target else ".helpers"
    source = f"import feedline as fl; from {home} import invert; pipeline = fl.source([1, 0]).map(lambda x: invert(x))"
    (tmp_path / "project" / "train.py").write_text(source)
    report = json.loads(cli("", "check", target, "--json", "--once", code=1).stdout)
    assert [each["sample"] for each in report["problems"][0]["samples"]] == [1]


@pytest.mark.parametrize(
    ("target", "problem"), [("script.py", "say what"), ("script.py:rate", "`rate` is of type float")]
)
def test_a_wrong_target_lists_what_the_file_offers(cli, target, problem):
    script = cli(SCRIPT, "profile", target, code=2)
    offers = [line.split()[0] for line in script.stderr.splitlines() if line.startswith("  ")]
    assert offers == ["script.py:dataset", "script.py:lines", "script.py:loader", "script.py:make"]
    assert problem in script.stderr
    assert script.stdout == ""


def test_an_error_in_the_script_shows_only_its_own_lines(cli):
    script = cli("import no_such_package", "check", "script.py:pipeline", code=2)
    assert script.stderr.count('File "') == 1
    assert "No module named 'no_such_package'" in script.stderr
