"""Every Python example in the manual is a program that runs, and every link leads somewhere."""

import importlib.util
import re
from pathlib import Path

import pytest

from localray.core import config
from tests.support import run_driver

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]


def name_of(page):
    return page.relative_to(ROOT).as_posix().removeprefix("docs/")


EXAMPLES = [
    pytest.param(source, id=f"{name_of(page)}-{number}")
    for page in PAGES
    for number, source in enumerate(re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text()), 1)
    if "def test_" not in source  # Those are run with the plugin's tests.
]


@pytest.mark.parametrize("source", EXAMPLES)
def test_an_example_runs(tmp_path, source):
    for library in ("torch", "xgboost"):  # No extra installs these.
        if f"import {library}" in source and not importlib.util.find_spec(library):
            pytest.skip(f"could not import '{library}'")

    _, stderr = run_driver(tmp_path, source, env={"HOME": str(tmp_path)})

    assert "Traceback" not in stderr


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
        assert not anchor or anchor in {
            re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings
        }


def test_the_reference_lists_every_setting():
    page = (ROOT / "docs" / "reference" / "settings.md").read_text()

    for name in (*config.Config.__struct_fields__, *config.WITHOUT_EFFECT):
        assert f"`{name}`" in page
