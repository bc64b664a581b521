import pytest
import torch

from gradgrad._effects.writes import changed_by, is_in_place, outer_writes

aten = torch.ops.aten


def test_names_that_write():
    assert all(map(is_in_place, ("add_", "__setitem__", "__iadd__")))
    assert not any(map(is_in_place, ("add", "__add__", "__getitem__", "__invert__")))


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_changes_its_statistics_only_in_training(training):
    args = torch.ones(3, 2), None, None, torch.zeros(2), torch.ones(2), training, 0.1, 1e-5
    results, statistics = changed_by(aten.native_batch_norm.default, args, {})
    assert (results, [*map(id, statistics)]) == ([], [*map(id, args[3:5])] * training)


def test_lists_and_out_arguments_are_results():
    a, b = torch.ones(1), torch.zeros(1)
    assert changed_by(aten._foreach_add_.Scalar, ([a, b], 1), {}) == ([a, b], [])
    assert changed_by(aten.neg.out, (a,), {"out": b}) == ([b], [])


def test_only_writes_to_older_memory_are_reported():
    outer, seen = torch.zeros(3), []
    with outer_writes(seen.append):
        own = outer + 1
        own[1:].add_(outer[1:])
        torch.tensor([1.0]).sub_(1)
        outer[1:].mul_(2)
        torch.neg(own, out=outer)
    assert seen == ["mul_", "neg"]
