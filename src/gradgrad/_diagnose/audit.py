"""The audit: which layers this install gets right at each order, alone and with gradgrad."""

import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradgrad._autodiff.mode import higher_order
from gradgrad._diagnose.derivatives import curve_through
from gradgrad._diagnose.differences import Verdict, every_mix, judge
from gradgrad._effects.generators import seeded

ORDER = 3

_WORDS = {"wrong": "WRONG", "not finite": "NaN", "raises": "missing", "no oracle": "unjudged"}
_COLUMN = 10


class Layer(NamedTuple):
    make: Callable[[], Callable[..., Any]]
    shapes: Sequence[tuple[int, ...]]
    """The shapes of its floating-point arguments."""


class _Bags(nn.EmbeddingBag):
    def forward(self) -> Tensor:  # type: ignore[override]
        return super().forward(torch.tensor([[0, 2, 2], [1, 3, 0]], device=self.weight.device))


def _ctc(scores: Tensor) -> Tensor:
    labels = torch.tensor([[1, 1], [2, 1]], device=scores.device)
    return F.ctc_loss(scores.log_softmax(2), labels, (4, 3), (2, 1))  # type: ignore[arg-type]


def _grid_sample(image: Tensor, grid: Tensor) -> list[Tensor]:
    # cuDNN takes over only where the corners are aligned.
    return [F.grid_sample(image, grid.tanh(), align_corners=aligned) for aligned in (False, True)]


_SEQUENCE, _IMAGE = (3, 2, 4), (2, 2, 4, 4)

LAYERS = {
    "Linear, Tanh": Layer(lambda: nn.Sequential(nn.Linear(4, 3), nn.Tanh()), [(3, 4)]),
    "GELU": Layer(nn.GELU, [(3, 4)]),
    "SiLU": Layer(nn.SiLU, [(3, 4)]),
    "Mish": Layer(nn.Mish, [(3, 4)]),
    "Hardsigmoid": Layer(nn.Hardsigmoid, [(3, 4)]),
    "GLU": Layer(nn.GLU, [(3, 4)]),
    "Softmax": Layer(lambda: nn.Softmax(1), [(3, 4)]),
    "LayerNorm": Layer(lambda: nn.LayerNorm(4), [(3, 4)]),
    "RMSNorm": Layer(lambda: nn.RMSNorm(4), [(3, 4)]),
    "BatchNorm2d": Layer(lambda: nn.BatchNorm2d(2), [_IMAGE]),
    "InstanceNorm2d": Layer(lambda: nn.InstanceNorm2d(2, affine=True), [_IMAGE]),
    "GroupNorm": Layer(lambda: nn.GroupNorm(1, 2), [_IMAGE]),
    "weight_norm": Layer(lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)), [(3, 4)]),
    "Conv2d": Layer(lambda: nn.Conv2d(2, 2, 3, stride=2, padding=1), [_IMAGE]),
    "ConvTranspose2d": Layer(lambda: nn.ConvTranspose2d(2, 2, 3, 2, 1, output_padding=1), [_IMAGE]),
    "MaxPool2d": Layer(lambda: nn.MaxPool2d(2), [_IMAGE]),
    "grid_sample": Layer(lambda: _grid_sample, [_IMAGE, (2, 3, 3, 2)]),
    "EmbeddingBag": Layer(lambda: _Bags(4, 3), []),
    "RNN": Layer(lambda: nn.RNN(4, 3), [_SEQUENCE]),
    "GRU": Layer(lambda: nn.GRU(4, 3), [_SEQUENCE]),
    "LSTM": Layer(lambda: nn.LSTM(4, 3), [_SEQUENCE]),
    "attention": Layer(lambda: F.scaled_dot_product_attention, [_IMAGE] * 3),
    "TransformerEncoderLayer": Layer(
        lambda: nn.TransformerEncoderLayer(4, 2, 6, dropout=0.0, activation="gelu"), [_SEQUENCE]
    ),
    "HuberLoss": Layer(nn.HuberLoss, [(3, 4)] * 2),
    "ctc_loss": Layer(lambda: _ctc, [(4, 2, 3)]),
    "cdist": Layer(lambda: torch.cdist, [(3, 4)] * 2),
    "det": Layer(lambda: torch.linalg.det, [(4, 4)]),
    "slogdet": Layer(lambda: torch.linalg.slogdet, [(4, 4)]),
    "solve": Layer(lambda: torch.linalg.solve, [(4, 4), (4, 2)]),
}


def verdicts(layer: Layer, device: torch.device, mixes: Iterable[str]) -> list[Verdict]:
    """The verdicts on `layer` as things stand here, inside `higher_order()` or not."""
    with seeded(0), warnings.catch_warnings(action="ignore"):
        f = layer.make()
        f = f.to(device) if isinstance(f, nn.Module) else f
        arguments = tuple(torch.randn(shape).to(device) for shape in layer.shapes)
        try:
            return list(judge(curve_through(f, arguments), mixes))
        except RuntimeError as error:
            return [Verdict(modes, "raises", error=error) for modes in mixes]


def _word(found: Sequence[Verdict]) -> str:
    """The worst of these verdicts. A star says that reverse mode alone is right."""
    statuses = {verdict.status for verdict in found}
    word = next((word for status, word in _WORDS.items() if status in statuses), "right")
    in_reverse = next(verdict.status for verdict in found if "F" not in verdict.modes)
    return f"{word}*" if word != "right" and in_reverse == "right" else word


def audit(device: torch.device) -> bool:
    """Print the table, a row at a time. True if gradgrad is right everywhere."""
    width, orders = max(map(len, LAYERS)) + 2, range(1, ORDER + 1)

    def show(first: str, cells: Iterable[str], column: int = _COLUMN) -> None:
        print((first.ljust(width) + "".join(c.ljust(column) for c in cells)).rstrip(), flush=True)

    print(f"PyTorch {torch.__version__} on {device}, against float64 finite differences\n")
    show("", ["PyTorch alone", "with gradgrad"], _COLUMN * ORDER)
    show("layer", [f"order {order}" for order in orders] * 2)
    right = [0, 0]
    for index, (name, layer) in enumerate(LAYERS.items(), 1):
        _progress(f"[{index}/{len(LAYERS)}] {name}")
        cells = []
        for side in (0, 1):
            with higher_order() if side else nullcontext():
                found = verdicts(layer, device, every_mix(ORDER))
            cells += [_word([v for v in found if len(v.modes) == order]) for order in orders]
            right[side] += all(verdict.status == "right" for verdict in found)
        _progress("")
        show(name, cells)
    print("\nEach cell covers every mix of reverse and forward mode at its order.")
    print("* Only where forward mode takes part: reverse mode alone is right.")
    print(f"Right throughout, of {len(LAYERS)}: {right[0]} alone, {right[1]} with gradgrad.")
    return right[1] == len(LAYERS)


def _progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)
