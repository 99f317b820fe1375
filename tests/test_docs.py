"""The manual is true: its code runs, its links lead somewhere, and its reference is that of today's docstrings."""

import re
import runpy
from pathlib import Path

import pytest

import feedline as fl

ROOT = Path(__file__).parent.parent
PAGES = {path.name: path for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", PAGES[page].read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def anchors(path):
    """Those of the headings, as GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture(scope="module")
def reference():
    """The names of the script that makes docs/reference.md."""
    return runpy.run_path(str(ROOT / "scripts" / "reference.py"))


@pytest.mark.timeout(240)
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)])
def test_examples_run(page, run_script):
    """The Python blocks of a page run in order, as one script, in an empty folder."""
    run_script("\n".join(blocks(page)), deadline=200)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", PAGES[page].read_text(encoding="utf-8")):
        file, _, anchor = link.partition("#")
        target = PAGES[page].parent / (file or page)
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_source_names_only_pages_that_exist():
    named = set()
    for path in ROOT.glob("src/**/*.py"):
        named.update(re.findall(r"docs/(\w+\.md)", path.read_text(encoding="utf-8")))
    assert named <= set(PAGES)


def test_the_reference_is_current(reference):
    assert PAGES["reference.md"].read_text(encoding="utf-8") == reference["page"](), "run: python scripts/reference.py"


def test_each_public_name_has_a_docstring_with_its_arguments(reference):
    assert list(reference["faults"]()) == []


def test_the_reference_has_what_the_package_offers():
    """The script reads the source, so this asks the running package."""
    offered = [f"feedline.{name}" for name in [*fl.__all__, "zip"]]
    offered += [f"Pipeline.{name}" for name in dir(fl.Pipeline) if not name.startswith("_") and name != "shape"]
    assert {name.replace(".", "").lower() for name in offered} <= anchors(PAGES["reference.md"])
