"""The kernels that only CUDA has. Their derivative formulas stay PyTorch's own."""

import torch


def native_dropout(x, p, train):
    p = 0.0 if train is False else p
    mask = torch.rand(x.shape, device=x.device) >= p
    return x * mask * (0.0 if p == 1 else 1 / (1 - p)), mask


def _plus(gates, bias):
    return gates if bias is None else gates + bias


def _thnn_fused_lstm_cell(input_gates, hidden_gates, cx, input_bias=None, hidden_bias=None):
    raw = (_plus(input_gates, input_bias) + _plus(hidden_gates, hidden_bias)).chunk(4, 1)
    gates = [part.tanh() if i == 2 else part.sigmoid() for i, part in enumerate(raw)]
    cy = gates[1] * cx + gates[0] * gates[2]
    return gates[3] * cy.tanh(), cy, torch.cat(gates, 1)


def _thnn_fused_lstm_cell_backward_impl(grad_hy, grad_cy, cx, cy, workspace, has_bias):
    admit, forget, candidate, emit = workspace.chunk(4, 1)
    grad_hy = torch.zeros_like(cy) if grad_hy is None else grad_hy
    through_memory = _plus(torch.ops.aten.tanh_backward(grad_hy * emit, cy.tanh()), grad_cy)
    parts = (
        torch.ops.aten.sigmoid_backward(through_memory * candidate, admit),
        torch.ops.aten.sigmoid_backward(through_memory * cx, forget),
        torch.ops.aten.tanh_backward(through_memory * admit, candidate),
        torch.ops.aten.sigmoid_backward(grad_hy * cy.tanh(), emit),
    )
    grad_gates = torch.cat(parts, 1)
    return grad_gates, through_memory * forget, grad_gates.sum(0) if has_bias else None


def _thnn_fused_gru_cell(input_gates, hidden_gates, hx, input_bias=None, hidden_bias=None):
    x, h = _plus(input_gates, input_bias).chunk(3, 1), _plus(hidden_gates, hidden_bias).chunk(3, 1)
    reset, update = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
    new = (x[2] + reset * h[2]).tanh()
    return new.lerp(hx, update), torch.cat([reset, update, new, hx, h[2]], 1)


def _thnn_fused_gru_cell_backward(grad_hy, workspace, has_bias):
    reset, update, new, hx, from_hidden = workspace.chunk(5, 1)
    by_new = torch.ops.aten.tanh_backward(grad_hy * (1 - update), new)
    by_reset = torch.ops.aten.sigmoid_backward(by_new * from_hidden, reset)
    by_update = torch.ops.aten.sigmoid_backward(grad_hy * (hx - new), update)
    gates = [torch.cat([by_reset, by_update, last], 1) for last in (by_new, by_new * reset)]
    return *gates, grad_hy * update, *(part.sum(0) if has_bias else None for part in gates)


def register():
    """Gives the library, which must be kept alive."""
    library = torch.library.Library("aten", "IMPL")
    for name, kernel in globals().items():
        if name.startswith(("native_", "_thnn_")):
            library.impl(name, kernel, "CUDA")
    for name in ("_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"):
        for overload in getattr(torch.ops.aten, name).overloads():
            library.impl(getattr(getattr(torch.ops.aten, name), overload), lambda *_: False, "CUDA")
    return library
