import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork")

# Eager mode stands on these, and nothing public replaces them. docs/limits.md says so.
FOUNDATIONS = (
    "torch._C.DisableTorchFunction",
    "torch._C._are_functorch_transforms_active",
    "torch._C._functorch.is_functorch_wrapped_tensor",
    "torch._C._get_dispatch_stack_at",
    "torch._C._get_function_stack_at",
    "torch._C._len_torch_",
    "torch._functorch.",
    "torch._ops.",
    "torch.autograd.forward_ad.",
    "torch.utils._python_dispatch.",
    "torch.utils._pytree.",
)


def outcomes(*names, every=1):
    command = [sys.executable, "-m", "tests.stacks.hidden", str(every), *names]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))


@pytest.mark.parametrize("every", [8, pytest.param(1, marks=pytest.mark.sweep)])
def test_a_missing_name_gives_the_right_answer_or_an_error_that_names_it(every):
    found = outcomes(every=every)
    assert len(found) > 50 // every
    for name, outcome in found.items():
        is_named = name.startswith(FOUNDATIONS) and name.rpartition(".")[2] in outcome
        assert outcome == "right" or is_named, f"without {name}: {outcome}"


@pytest.mark.xfail(reason="PyTorch has no public way to list the function modes that are on")
def test_a_missing_foundation_gives_the_right_answer():
    assert [*outcomes("torch._C._len_torch_function_stack").values()] == ["right"]
