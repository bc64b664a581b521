"""The source keeps to docs/architecture.md, and the page to the source."""

import ast
import re
import runpy
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import gradgrad as gg
from gradgrad._ir.dump import STAGES
from tests.test_package import PARTS

ROOT, PACKAGE = Path(__file__).parents[1], Path(gg.__file__).parent
PAGE = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
ROOMS = PARTS.split()
TREES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    ): ast.parse(path.read_text(encoding="utf-8"))
    for path in PACKAGE.rglob("*.py")
}


def imported(tree):
    """The package's modules that `tree` imports, in any form and at any depth."""
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found.update(name if name in TREES else node.module for name in names)
    return found.intersection(TREES)


def without_type_checking(tree):
    """A table of rules may name, in annotations only, the class that reads the table."""
    body = [n for n in tree.body if getattr(getattr(n, "test", None), "id", "") != "TYPE_CHECKING"]
    return ast.Module(body, [])


def room_of(module):
    return f"{module}.".split(".")[1]


@pytest.mark.parametrize(
    "source",
    [
        "import gradgrad._scan.loop",
        "import torch, gradgrad._scan.loop as loop",
        "from gradgrad._scan import loop",
        "def late():\n    from gradgrad._scan.loop import unrolled",
    ],
)
def test_each_form_of_import_is_seen(source):
    assert imported(ast.parse(source)) == {"gradgrad._scan.loop"}


def test_the_page_lists_every_room_in_order():
    assert re.findall(r"^\| `(_\w+)` \|", PAGE, re.MULTILINE) == ROOMS
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} <= set(ROOMS)


@pytest.mark.parametrize("room", ROOMS)
def test_imports_point_one_way(room):
    allowed = {*ROOMS[ROOMS.index(room) :], "errors"}
    for module, tree in TREES.items():
        if room_of(module) == room:
            assert not {name for name in imported(tree) if room_of(name) not in allowed}, module


def test_no_modules_import_each_other():
    run = {module: imported(without_type_checking(tree)) for module, tree in TREES.items()}
    order = list(TopologicalSorter(run).static_order())  # A circle raises, and is named.
    assert order.index("gradgrad._scan.steps") < order.index("gradgrad._scan.loop")


def test_private_modules_of_pytorch_are_imported_in_one_room():
    for module, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom) and room_of(module) != "_torch":
                home = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    assert not re.match(r"torch(\.\w+)*\._", home + alias.name), module


def test_the_example_prints_what_the_page_shows(dumped, tmp_path):
    def portable(lines):  # The tile follows the processor's cache and vectors.
        return [re.sub(r"tile of \d+", "tile of some", line) for line in lines]

    script = tmp_path / "loss.py"
    script.write_text(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], encoding="utf-8")
    runpy.run_path(str(script))
    printed = dumped()
    shown = dict(re.findall(r"```text\n== (\w+) ==\n(.*?)```", PAGE, re.DOTALL))
    assert tuple(shown) == STAGES
    for stage, text in shown.items():
        assert portable(printed[stage]) == portable(text.splitlines())


def test_excerpts_are_in_the_files_that_they_name():
    excerpts = re.findall(r"```py\n# (\S+)\n(.*?)```", PAGE, re.DOTALL)
    assert len(excerpts) >= 3
    for file, text in excerpts:
        assert text in (PACKAGE / file).read_text(encoding="utf-8")


def test_the_files_that_the_page_names_exist():
    files = re.findall(r"`((?:_|tests/)[\w/]+\.py)`", PAGE)
    assert len(files) > 10
    assert not [file for file in files if not ((ROOT / file).exists() or (PACKAGE / file).exists())]


def test_a_class_name_has_one_meaning():
    classes = (node for tree in TREES.values() for node in tree.body if type(node) is ast.ClassDef)
    counts = Counter(node.name.lstrip("_") for node in classes)
    assert [name for name, count in counts.items() if count > 1] == []
