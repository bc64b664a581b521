"""Edits that each put one fault into a training script.

Each gives the new source, or None if the script has no place for it. The lines at which a finding
counts as right end in `MARK`.
"""

import ast
import re
import textwrap

MARK = "  # planted"

_ACTIVATIONS = ("nn.Tanh", "nn.SiLU", "nn.ReLU", "nn.LeakyReLU")
_LAYER = """\
import numpy, torch, torch.utils.checkpoint
class Blind(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda h: h.sin())
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, gradient: None)
class Planted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        {}
    def forward(self, h):
{}
"""


def _calls(source, is_wanted):
    """The calls whose function, as it is spelled, is wanted; in the order of the source."""
    found = [
        node
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call) and is_wanted(ast.unparse(node.func))
    ]
    return sorted(found, key=lambda node: (node.lineno, node.col_offset))


def _backward_calls(source):
    return _calls(source, lambda name: name.endswith(".backward"))


def _steps(source):
    return _calls(source, re.compile(r"(optimizer|for_\w+|adam\[\w+\])\.step").fullmatch)


def _replaced(source, node, text, *, is_marked=False):
    """`source` with `text` in place of `node`. Further lines of `text` get that one's indent."""
    lines = [line.encode() for line in source.split("\n")]
    head = lines[node.lineno - 1][: node.col_offset].decode()
    tail = lines[node.end_lineno - 1][node.end_col_offset :].decode()
    new = head + text.replace("\n", "\n" + " " * len(head)) + tail + MARK * is_marked
    lines[node.lineno - 1 : node.end_lineno] = [new.encode()]
    return b"\n".join(lines).decode()


def _at_backward(lines):
    """Puts `lines` before the last backward pass. They may change its loss, `planted`."""

    def plant(source):
        for call in _backward_calls(source)[-1:]:
            arguments = ", ".join(map(ast.unparse, call.args))
            loss = ast.unparse(call.func.value)
            return _replaced(
                source, call, f"planted = {loss}\n{lines}\nplanted.backward({arguments})"
            )
        return None

    return plant


def _in_optimizer(spelling):
    def plant(source):
        for call in _calls(source, re.compile(r"(torch|gg)\.optim\.[A-Z]\w+").fullmatch)[:1]:
            call.args[0] = ast.parse(spelling.format(ast.unparse(call.args[0])), mode="eval").body
            return "import copy\n" + _replaced(source, call, ast.unparse(call), is_marked=True)
        return None

    return plant


def _in_model(body, setup="pass"):
    """Adds a layer after the first activation, or else after the first linear layer."""

    def plant(source):
        places = _calls(source, _ACTIVATIONS.__contains__) or _calls(source, "nn.Linear".__eq__)
        for call in places[:1]:
            layer = _LAYER.format(setup, textwrap.indent(body, " " * 8))
            return layer + _replaced(source, call, f"nn.Sequential({ast.unparse(call)}, Planted())")
        return None

    return plant


def _zeroed_before_the_step(source):
    for step in _steps(source)[:1]:
        clearing = f"{ast.unparse(step.func.value)}.zero_grad(){MARK}"
        if not step.args:
            return _replaced(source, step, f"{clearing}\n{ast.unparse(step)}")
        for call in _backward_calls(source)[:1]:
            return _replaced(source, call, f"{ast.unparse(call)}\n{clearing}")
    return None


def _never_zeroed(source):
    clearings = _calls(source, lambda name: name.endswith(".zero_grad"))
    for call in reversed(clearings):
        source = _replaced(source, call, "pass")
    for call in reversed(_backward_calls(source)):
        source = _replaced(source, call, ast.unparse(call), is_marked=True)
    return source if clearings else None


def _backward_after_the_step(source):
    for call in _backward_calls(source)[-1:]:
        below = (s for s in _steps(source) if s.lineno > call.lineno and not s.args)
        step = next((s for s in below if s.col_offset == call.col_offset), None)
        clearings = _calls(source, lambda name: name.endswith(".zero_grad"))
        if step is None or any(clearing.lineno > step.lineno for clearing in clearings):
            return None
        # The loss is computed after the step too, or else PyTorch itself would object.
        is_computed_here = isinstance(call.func.value, ast.Call)
        if is_computed_here:
            moved = f"{ast.unparse(step)}\n{ast.unparse(call)}{MARK}"
            return _replaced(_replaced(source, step, moved), call, "pass")
    return None


def _without_create_graph(source):
    taking = _calls(source, lambda name: name.startswith("torch.autograd."))
    for call in [call for call in taking if "create_graph=True" in ast.unparse(call)][:1]:
        text = ast.unparse(call).replace("create_graph=True", "create_graph=False")
        return _replaced(source, call, text, is_marked=True)
    return None


# For each fault: the kinds of finding that describe it, and the edit.
FAULTS = {
    "loss reaches no weight": (
        {"inert_term"},
        _at_backward(f"planted = torch.autograd.Variable(planted, requires_grad=True){MARK}"),
    ),
    "weight in no optimizer": ({"untrained_weight"}, _in_optimizer("list({})[1:]")),
    "optimizer of another model": ({"untrained_weight"}, _in_optimizer("copy.deepcopy(list({}))")),
    "layer made anew": (
        {"inert_term"},
        _at_backward(
            f"head = torch.nn.Linear(1, 1, dtype=planted.dtype){MARK}\n"
            "planted = planted + head(planted.reshape(1)).sum().tanh()"
        ),
    ),
    "zeroed before the step": ({"lost_gradient"}, _zeroed_before_the_step),
    "never zeroed": ({"stale_gradient"}, _never_zeroed),
    "backward after the step": ({"lost_gradient"}, _backward_after_the_step),
    "no create_graph": ({"inert_term"}, _without_create_graph),
    "NaN in the gradient": (
        {"non_finite"},
        _at_backward(f"planted = planted + (0 * planted).abs().sqrt(){MARK}"),
    ),
    "reentrant checkpoint": (
        {"inert_term", "not_differentiable"},
        _in_model(
            "block = lambda z: self.gain * z.tanh()\n"
            f"z = torch.utils.checkpoint.checkpoint(block, h.detach(), use_reentrant=True){MARK}\n"
            "return h * (1 + z)",
            "self.gain = torch.nn.Parameter(torch.tensor(0.1))",
        ),
    ),
    "Function without a gradient": (
        {"wrong_derivative", "not_differentiable"},
        _in_model(f"return h + Blind.apply(h){MARK}"),
    ),
    "NumPy over several lines": (
        {"not_differentiable"},
        _in_model(
            f"array = h.detach().numpy(){MARK}\n"
            "array = numpy.tanh(array) + 0.1 * array\n"
            "return h + torch.from_numpy(array)"
        ),
    ),
    "FFT along the points": (
        {"rows_coupled"},
        _in_model(
            f"spectrum = torch.fft.rfft(h, dim=0){MARK}\n"
            f"return h + torch.fft.irfft(spectrum[:3], len(h), dim=0){MARK}"
        ),
    ),
    "convolution along the points": (
        {"rows_coupled"},
        _in_model(
            "rows = h.flatten(1).T.unsqueeze(1)\n"
            f"rows = torch.conv1d(rows, h.new_full((1, 1, 3), 0.3), padding=1){MARK}\n"
            "return rows.squeeze(1).T.reshape(h.shape)"
        ),
    ),
}
# These are faults only in a program that wants the slope at each of many points.
OF_POINTS = ("FFT along the points", "convolution along the points")
