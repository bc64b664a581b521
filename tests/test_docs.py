"""Each page's Python runs from top to bottom, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from tests.test_package import ERRORS, SIGNATURES

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def text(name):
    return PAGES[name].read_text(encoding="utf-8")


# The troubleshooting page holds code that is meant to fail, and has tests of its own.
@pytest.mark.parametrize(
    "name", [name for name in PAGES if BLOCK.search(text(name)) and name != "troubleshooting.md"]
)
def test_code_runs(name, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(BLOCK.findall(text(name))), encoding="utf-8")
    exec(compile(script.read_text(encoding="utf-8"), script, "exec"), {"__name__": "page"})


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    prose = re.sub(r"```.*?```", "", text(name), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = PAGES[name].parent / file if file else PAGES[name]
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    assert {*re.findall(r"\(docs/([\w-]+\.md)", text("README.md")), "README.md"} == set(PAGES)


def test_the_reference_has_every_public_name_with_its_signature():
    page = text("reference.md").replace('"', "'")
    for name, signature in SIGNATURES.items():
        assert f"`{name.rpartition('.')[2]}{signature}`" in page
    for name in ERRORS:
        assert f"`{name.removeprefix('errors.')}`" in page
