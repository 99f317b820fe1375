"""Each Keras is imported once, by a script that runs all the checks."""

import ast
from pathlib import Path

import pytest

CHECKS = Path(__file__).with_name("keras_checks.py").read_text(encoding="utf-8")
REPORTS = Path(__file__).parents[2] / "examples" / "reports"
BACKENDS = ["tensorflow", "jax", "torch"]

pytestmark = pytest.mark.timeout(300)


def printed(script):
    """The values on its lines of the form `name: value`."""
    return [ast.literal_eval(line.partition(": ")[2]) for line in script.stdout.splitlines()]


@pytest.mark.parametrize(("package", "backend"), [*(("keras", name) for name in BACKENDS), ("tf_keras", "tensorflow")])
def test_checks(run_script, package, backend):
    script = run_script(CHECKS, package, env={"KERAS_BACKEND": backend}, deadline=280)
    assert "\nOK" in script.stderr


def test_report_end_of_first_epoch(run_script):
    source = (REPORTS / "end_of_first_epoch.py").read_text(encoding="utf-8")
    script = run_script(source, 8000, env={"KERAS_BACKEND": "torch"}, deadline=280)
    assert printed(script) == [[8000] * 3, [1333] * 3]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("stuck_predict", [3 * row + 1 for row in range(10)]), ("cant_pickle", [shade / 2 - 1 for shade in range(64)])],
)
def test_report_on_predict(run_script, name, expected):
    assert printed(run_script((REPORTS / f"{name}.py").read_text(encoding="utf-8"), deadline=280)) == [expected]
