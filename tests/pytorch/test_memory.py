import numpy as np
import pytest
import torch

from gradgrad._torch.memory import RAM, is_exclusive, is_lent


def test_a_new_tensor_is_the_only_way_to_its_memory():
    x = torch.ones(3)
    assert (is_exclusive(x), is_lent(x)) == (True, False)
    assert not is_exclusive(x[1:])


@pytest.mark.parametrize(
    "lend", [torch.Tensor.numpy, np.from_dlpack, torch.Tensor.detach, lambda x: x[1:]]
)
def test_memory_that_another_can_reach(lend):
    _borrowed = lend(x := torch.ones(3))
    assert (is_exclusive(x), is_lent(x)) == (False, True)


def test_the_bytes_of_a_tensor():
    x = torch.tensor([1, 2, 3], dtype=torch.uint8)
    assert RAM[x.data_ptr() : x.data_ptr() + 3] == bytes([1, 2, 3])
