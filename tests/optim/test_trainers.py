"""The recipes of docs/trainers.md. Each has its own process, since libraries change defaults."""

import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs/trainers.md").read_text(encoding="utf-8")
RECIPES = dict(re.findall(r"^## (\w+)\n.*?^```py\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE))
ERRORS = {"GaussNewton": 1e-6, "Broyden": 1e-4, "LBFGS": 1e-2}


@pytest.mark.sweep
@pytest.mark.parametrize("library", RECIPES)
def test_each_optimizer_solves_the_recipe(library, tmp_path):
    if not find_spec(library.lower()):
        pytest.skip(f"needs {library}")
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("one_recipe.py"), *ERRORS],
        input=RECIPES[library],
        env=os.environ | {"DDE_BACKEND": "pytorch"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    found = json.loads(done.stdout.splitlines()[-1])
    for method, allowed in ERRORS.items():
        assert all(error < allowed and not slow for error, slow in found[method]), found
