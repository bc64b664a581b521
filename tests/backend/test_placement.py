"""What `placement` lets into a CUDA graph must never make the host wait for the device."""

import warnings
from contextlib import suppress
from itertools import islice

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from gradgrad._backend.placement import obstacle
from gradgrad._ir.graph import Node, Value
from tests.devices import mock
from tests.twins.opdb import OPERATORS

_PARTS = 8


class Waits(TorchDispatchMode):
    """Notes the operators that would be captured, and those of them that wait."""

    def __init__(self):
        super().__init__()
        self.captured, self.waiting = set(), set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = op(*args, **(kwargs or {}))
        *given, results = tree_map_only(
            torch.Tensor, lambda x: Value(x.shape, x.dtype, x.device), (args, kwargs or {}, result)
        )
        results = tuple(y for y in tree_leaves(results) if isinstance(y, Value))
        # A graph has no operator that writes, or that gives a plain number.
        if results and not op._schema.is_mutable and not obstacle(Node(op, *given, results)):
            self.captured.add(op)
            if any("synchronizing" in str(warning.message) for warning in caught):
                self.waiting.add(str(op))
        return result


@pytest.fixture
def waits(cuda):
    if mock.is_installed():
        pytest.skip("needs CUDA's own kernels")
    torch.cuda.set_sync_debug_mode("warn")
    yield Waits()
    torch.cuda.set_sync_debug_mode("default")


def differentiate_twice(outputs, inputs):
    for _ in range(2):
        if ys := [y for y in tree_leaves(outputs) if torch.is_tensor(y) and y.requires_grad]:
            total = sum(y.abs().square().sum() for y in ys)
            outputs = torch.autograd.grad(total, inputs, create_graph=True, allow_unused=True)


@pytest.mark.sweep
@pytest.mark.parametrize("part", range(_PARTS))
def test_pytorchs_own_samples(part, cuda, waits):
    # Some kernels are compiled at their first call, which takes a second.
    operators = [op for name, op in OPERATORS.items() if not name.startswith("special.")]
    for operator in operators[part::_PARTS]:
        for sample in islice(operator.sample_inputs(cuda, torch.float32, requires_grad=True), 8):
            given = tree_leaves((sample.input, sample.args, sample.kwargs))
            inputs = [x for x in given if torch.is_tensor(x) and x.requires_grad]
            # Not every operator has a second derivative.
            with suppress(RuntimeError), waits:
                differentiate_twice(operator(sample.input, *sample.args, **sample.kwargs), inputs)
    assert len(waits.captured) > 50
    assert not waits.waiting


def test_many_indices_which_take_other_kernels(cuda, waits):
    table = torch.randn(50, 8, device=cuda, requires_grad=True)
    index = torch.randint(50, (5000,), device=cuda)
    with waits:
        rows = torch.nn.functional.embedding(index, table) * table[index]
        differentiate_twice(rows * table.index_select(0, index), [table])
    assert torch.ops.aten.embedding_dense_backward.default in waits.captured
    assert not waits.waiting


def test_a_wait_is_noticed(cuda, waits, monkeypatch):
    monkeypatch.setattr("gradgrad._backend.placement._LAUNCHES_ONLY", {"nonzero"})
    with waits:
        torch.ones(3, device=cuda).nonzero()
    assert waits.waiting == {"aten.nonzero.default"}
