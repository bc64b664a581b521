import pytest
import torch

from gradgrad._torch.dispatch import memory_id, only_views
from gradgrad._torch.schemas import functional, schema, schema_arguments

aten = torch.ops.aten


@pytest.mark.parametrize(
    ("op", "written", "returned"),
    [
        (aten.add.Tensor, (), (None,)),
        (aten.add_.Tensor, ("self",), ("self",)),
        (aten.t.default, (), ("self",)),
        (aten.sort.values, ("values", "indices"), ("values", "indices")),
    ],
)
def test_what_an_operator_writes_and_returns(op, written, returned):
    assert (schema(op).written, schema(op).returned) == (written, returned)


def test_draws_and_dependence_on_data():
    ops = aten.bernoulli.p, aten.nonzero.default, aten._local_scalar_dense.default
    found = [(s.random, s.shape_depends_on_data, s.reads_data) for s in map(schema, ops)]
    assert found == [(True, False, False), (False, True, False), (False, False, True)]


@pytest.mark.parametrize(
    ("op", "pure"),
    [
        (aten.mul_.Scalar, aten.mul.Scalar),
        (aten.add.out, aten.add.Tensor),
        (aten.__iand__.Tensor, aten.__and__.Tensor),
        (aten.normal_.default, aten.normal_functional.default),
        (aten.bernoulli_.float, aten.bernoulli.p),
    ],
)
def test_the_functional_form(op, pure):
    assert functional(op) is pure


def test_defaults_are_filled_in():
    assert schema_arguments(aten.addmm.default, "abc", {"alpha": 3}) == ["a", "b", "c", 1, 3]


def test_views_are_known_even_where_the_schema_hides_them():
    assert all(map(only_views, (aten.t.default, aten._unsafe_view.default)))
    assert not any(map(only_views, (aten.clone.default, aten.add_.Tensor)))


def test_memory_without_data_is_still_told_apart():
    a, b = torch.empty(0), torch.empty(0)
    assert memory_id(a) == memory_id(a.view(0, 1)) != memory_id(b)
