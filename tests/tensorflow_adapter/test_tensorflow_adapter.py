"""TensorFlow is imported once, by a script that runs all the checks."""

from pathlib import Path

import pytest

CHECKS = Path(__file__).with_name("tensorflow_checks.py")
REPORTS = Path(__file__).parents[2] / "examples" / "reports"

pytestmark = pytest.mark.timeout(300)


@pytest.fixture
def run_file(run_script):
    return lambda path, **options: run_script(path.read_text(encoding="utf-8"), deadline=280, **options)


def test_checks(run_file):
    # With one thread in the shared pool, an op that waits for another is a hang.
    assert "\nOK" in run_file(CHECKS, env={"KERAS_BACKEND": "tensorflow", "TF_NUM_INTEROP_THREADS": "1"}).stderr


def test_report_parallel_map(run_file):
    shifts = [(0, 0), (44, 0), (-44, 0), (0, 44), (0, -44)]
    assert run_file(REPORTS / "parallel_map.py").stdout.splitlines() == [
        f"shift_with_{library}: {label, (224, 224, 3), *shift}"
        for library in ("tensorflow", "feedline")
        for label in range(6)
        for shift in shifts
    ]


def test_report_mixed_up_leaves(run_file):
    one_pass = [
        (True, True, ("float16", (2, 5), n + 0.0), ("float32", (2, 6), n + 100.0), ("float16", (2, 1), n + 200.0))
        for n in range(20)
    ]
    assert run_file(REPORTS / "mixed_up_leaves.py").stdout.splitlines() == [f"element: {each}" for each in one_pass] * 3
