import pytest
import torch

import gradgrad as gg
from gradgrad._backend import inductor


def test_a_failure_of_inductor_costs_speed_and_no_more(device, monkeypatch):
    def fail(*_):
        raise RuntimeError("Cannot find a working triton installation")

    monkeypatch.setattr(inductor, "compile_with_inductor", fail)
    compiled = gg.compile(lambda x: x.sin().sum(), backend="inductor", strict=True)
    xs = [torch.randn(5, device=device, requires_grad=True) for _ in range(4)]
    with pytest.warns(RuntimeWarning, match="working triton") as caught:
        gradients = [torch.autograd.grad(compiled(x), x)[0] for x in xs]
    assert len(caught) == 1
    torch.testing.assert_close(gradients, [x.cos() for x in xs])
    assert "Inductor failed" in compiled.explain(xs[0])
