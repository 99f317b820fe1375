import json

import pytest


@pytest.fixture
def cli(run_script):
    """Runs `feedline ARGUMENTS` in a folder whose script.py holds the source."""

    def cli(source, *arguments, code=0, **options):
        return run_script(source, *arguments, how=["-m", "feedline"], code=code, **options)

    return cli


@pytest.fixture
def check(cli):
    """The JSON report of `feedline check`, with the samples of each kind of problem under "found"."""

    def check(source, *arguments, code=1, name="pipeline"):
        report = json.loads(cli(source, "check", f"script.py:{name}", "--json", *arguments, code=code).stdout)
        report["found"] = {}
        for problem in report["problems"]:
            samples = report["found"].setdefault(problem["kind"], [])
            samples += (each["sample"] for each in problem["samples"])
        return report

    return check
