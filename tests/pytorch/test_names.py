import pytest
import torch

from gradgrad._torch.names import Private, private
from gradgrad.errors import DerivativeError


def test_a_name_is_found_or_replaced():
    assert private("torch", "sin", max) is torch.sin
    assert private("torch", "_gone", max) is private("torch._gone", "sin", max) is max


def test_a_missing_name_raises_only_when_it_is_called():
    missing = Private("torch._C")._gone
    with pytest.raises(DerivativeError, match=r"lacks torch\._C\._gone"):
        missing(1)
