"""The troubleshooting page: what it calls broken fails as it says, and the cure is sound."""

import re
from pathlib import Path

import pytest

import gradgrad as gg
from tests.diagnose.cases import assert_sound

pytestmark = pytest.mark.usefixtures("check_both_ways")

PAGE = (Path(__file__).parents[2] / "docs" / "troubleshooting.md").read_text()
OPENING, *SECTIONS = PAGE.split("\n## ")
SYMPTOMS = {section.partition("\n")[0]: section for section in SECTIONS if "def broken" in section}


def run(text, names):
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(compile(block, "train.py", "exec"), names)


def test_opening_prints_what_the_page_shows(capsys):
    run(OPENING, {})
    (shown,) = re.findall(r"```text\n(.*?)```", OPENING, re.DOTALL)
    # There is no file to quote the line from.
    assert capsys.readouterr().out == re.sub(r"  > .*\n", "", shown)


@pytest.mark.parametrize("heading", SYMPTOMS)
def test_symptom(heading):
    names, section = {}, SYMPTOMS[heading]
    run(OPENING.replace("print(gg.check(loss, x))", ""), names)
    run("".join(re.findall(r"```python\nnormed = .*?\n", PAGE)) + "```", names)
    run(section, names)
    broken, mended, x = names["broken"], names["mended"], names["x"]

    (kind,) = re.findall(r"[Ff]ound as\s`(\w+)`", section)
    assert [finding.kind for finding in gg.check(broken, x).findings] == [kind]
    if heading.startswith('"'):
        with pytest.raises(RuntimeError, match=re.escape(heading.strip('"'))):
            broken(x).backward()
    else:
        broken(x).backward()
    assert_sound(gg.check(mended, x))
