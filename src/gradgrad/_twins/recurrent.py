"""GRU, LSTM and RNN: each cell in plain operations, and each layer as a scan over its cell."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradgrad._autodiff.mode import is_active
from gradgrad._autodiff.patches import patch
from gradgrad._autodiff.registry import twin_of
from gradgrad._scan.loop import autocast_dtype, is_traced, loop
from gradgrad._scan.steps import Tensors
from gradgrad._torch.functorch import tracing
from gradgrad._torch.interception import function_mode_count, without_function_modes
from gradgrad._torch.isolation import untraced
from gradgrad._twins.precision import cast
from gradgrad._twins.recurrent_packing import Packing


def _gru(from_input: Tensor, from_hidden: Tensor, state: Tensors) -> Tensors:
    reset_x, update_x, new_x = from_input.chunk(3, -1)
    reset_h, update_h, new_h = from_hidden.chunk(3, -1)
    new = torch.tanh(new_x + torch.sigmoid(reset_x + reset_h) * new_h)
    return [new + torch.sigmoid(update_x + update_h) * (state[0] - new)]


def _lstm(from_input: Tensor, from_hidden: Tensor, state: Tensors) -> Tensors:
    admit, forget, candidate, emit = (from_input + from_hidden).chunk(4, -1)
    memory = torch.sigmoid(forget) * state[1] + torch.sigmoid(admit) * torch.tanh(candidate)
    return [torch.sigmoid(emit) * torch.tanh(memory), memory]


def _elman(
    activation: Callable[[Tensor], Tensor], from_input: Tensor, from_hidden: Tensor, _: Tensors
) -> Tensors:
    return [activation(from_input + from_hidden)]


class _Kind(NamedTuple):
    layer_kernel: Callable[..., Any]
    cell_kernel: Callable[..., Any]
    update: Callable[[Tensor, Tensor, Tensors], Tensors]
    gates: int


_KINDS = (
    _Kind(torch.gru, torch.gru_cell, _gru, 3),
    _Kind(torch.lstm, torch.lstm_cell, _lstm, 4),
    _Kind(torch.rnn_tanh, torch.rnn_tanh_cell, partial(_elman, torch.tanh), 1),
    _Kind(torch.rnn_relu, torch.rnn_relu_cell, partial(_elman, torch.relu), 1),
)


class _CellWeights(NamedTuple):
    w_ih: Tensor
    w_hh: Tensor
    b_ih: Tensor | None = None
    b_hh: Tensor | None = None
    projection: Tensor | None = None

    @classmethod
    def of(cls, flat: Tensors) -> "_CellWeights":
        """From one direction of one layer, as PyTorch lists it: only a projection is unpaired."""
        return cls(*flat[:-1])._replace(projection=flat[-1]) if len(flat) % 2 else cls(*flat)


def _as_list(hx: Tensor | Tensors) -> list[Tensor]:
    return [hx] if isinstance(hx, Tensor) else list(hx)


def _fits(kind: _Kind, input: Tensor, state: Tensors, weights: _CellWeights) -> bool:
    """Whether a cell's shapes agree. If not, PyTorch's kernel raises, where we would broadcast."""
    return (
        input.dim() == 2
        and len(state) == (2 if kind.update is _lstm else 1)
        and all(part.dim() == 2 and part.shape[0] == input.shape[0] for part in state)
        and weights.w_ih.shape == (kind.gates * state[-1].shape[1], input.shape[1])
        and weights.w_hh.shape == (weights.w_ih.shape[0], state[0].shape[1])
    )


def _cell(
    kind: _Kind,
    input: Tensor,
    hx: Tensor | Tensors,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Any:
    state, weights = _as_list(hx), _CellWeights(w_ih, w_hh, b_ih, b_hh)
    if not _fits(kind, input, state, weights):
        return NotImplemented
    new = kind.update(F.linear(input, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
    if autocast_dtype(input) is not None:
        blanks = [weight if weight is None else _Blank(weight) for weight in weights[:4]]
        new = _cast(new, _sample(kind.cell_kernel, _Blank(input, 0), _blank_state(hx, 0), *blanks))
    return new[0] if isinstance(hx, Tensor) else tuple(new)


class _Blank:
    """A tensor of zeros like `like`, not yet made, with one entry along each of `single_axes`."""

    def __init__(self, like: Tensor, *single_axes: int) -> None:
        self.shape = [1 if axis in single_axes else int(n) for axis, n in enumerate(like.shape)]
        self.dtype, self.device = like.dtype, like.device


def _blank_state(hx: Tensor | Tensors, *single_axes: int) -> Any:
    blanks = [_Blank(part, *single_axes) for part in _as_list(hx)]
    return blanks[0] if isinstance(hx, Tensor) else blanks


def _sample(kernel: Callable[..., Any], *args: Any) -> Any:
    """Under autocast each vendor's kernel picks its own dtypes, so we ask it on one blank step.

    It runs for real even in a trace, since CUDA's fused cells cannot run on tensors without data.
    """

    def made(item: Any) -> Any:
        if isinstance(item, _Blank):
            return torch.zeros(item.shape, dtype=item.dtype, device=item.device)
        return [*map(made, item)] if isinstance(item, list) else item

    with untraced(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")
        return kernel(*map(made, args))


def _direction(
    kind: _Kind, inputs: Tensor, live: Tensors, state: Tensors, flat: Tensors, reverse: bool
) -> tuple[Tensor, Tensors]:
    """One pass over `(time, batch, features)`. `live` is empty, or holds the mask of real steps."""

    def advance(
        from_input: Tensor,
        from_hidden: Tensor,
        projection: Tensor | None,
        old: Tensors,
        *real: Tensor,
    ) -> tuple[Tensors, Tensors]:
        new = kind.update(from_input, from_hidden, old)
        if projection is not None:
            new = [F.linear(new[0], projection), new[1]]
        if autocasts:
            new = _cast(new, old)
        if real:
            new = [torch.where(real[0], *pair) for pair in zip(new, old, strict=True)]
        return new, new[:1]

    def traced_step(state: Tensors, xs: Tensors, flat: Tensors) -> tuple[Tensors, Tensors]:
        # The compiler takes the input's product out of the loop by itself, and fuses it better.
        w_ih, w_hh, b_ih, b_hh, projection = _CellWeights.of(flat)
        products = F.linear(xs[0], w_ih, b_ih), F.linear(state[0], w_hh, b_hh)
        return advance(*products, projection, state, *xs[1:])

    autocasts, length = autocast_dtype(inputs) is not None, inputs.shape[0]
    if is_traced():
        state, (outputs,) = loop(traced_step, state, [inputs, *live], flat, length, reverse=reverse)
        return outputs, state

    w_ih, w_hh, b_ih, b_hh, projection = _CellWeights.of(flat)
    xs, transposed = [F.linear(inputs, w_ih, b_ih), *live], w_hh.t()

    def step(state: Tensors, xs: Tensors, _: Tensors) -> tuple[Tensors, Tensors]:
        from_hidden = state[0] @ transposed if b_hh is None else b_hh.addmm(state[0], transposed)
        return advance(xs[0], from_hidden, projection, state, *xs[1:])

    # No operator of a cell needs its twin, and the mode would cost microseconds on each.
    alone = function_mode_count() == 1 and type(inputs) is Tensor
    with without_function_modes() if alone else nullcontext():
        state, (outputs,) = loop(step, state, xs, (), length, reverse=reverse)
    return outputs, state


class _Stack(NamedTuple):
    """The arguments that padded and packed calls share, under PyTorch's names."""

    hx: Tensor | Tensors
    params: Tensors
    has_biases: bool
    num_layers: int
    dropout: float
    train: bool
    bidirectional: bool

    def weights(self, index: int) -> Tensors:
        each = len(self.params) // (self.num_layers * (1 + self.bidirectional))
        return self.params[index * each : (index + 1) * each]

    def fits(self, kind: _Kind, step_input: Tensor) -> bool:
        state, count = _as_list(self.hx), self.num_layers * (1 + self.bidirectional)
        return (
            all(part.dim() == 3 and part.shape[0] == count for part in state)
            and len(self.params) in (count * (2 + 2 * self.has_biases + extra) for extra in (0, 1))
            and _fits(
                kind, step_input, [part[0] for part in state], _CellWeights.of(self.weights(0))
            )
        )

    def run(
        self, kind: _Kind, inputs: Tensor, live: Tensors, drop: Callable[[Tensor, float], Tensor]
    ) -> list[Tensor]:
        """The last layer's outputs, then each part of the final state."""
        initial = list(zip(*(part.unbind() for part in _as_list(self.hx)), strict=True))
        finals: list[Tensors] = []
        for layer in range(self.num_layers):
            if layer and self.train and self.dropout:
                inputs = drop(inputs, self.dropout)
            outputs = []
            for reverse in (False, True)[: 1 + self.bidirectional]:
                state, flat = initial[len(finals)], self.weights(len(finals))
                output, final = _direction(kind, inputs, live, state, flat, reverse)
                outputs.append(output)
                finals.append(final)
            inputs = torch.cat(outputs, -1) if self.bidirectional else outputs[0]
        return [inputs, *(torch.stack(parts) for parts in zip(*finals, strict=True))]

    def blank(self) -> "_Stack":
        params: Any = [_Blank(weight) for weight in self.params]
        return self._replace(hx=_blank_state(self.hx, 1), params=params, dropout=0.0)


def _padded(kind: _Kind, stack: _Stack, input: Tensor, batch_first: bool) -> Any:
    if input.dim() != 3:
        return NotImplemented
    inputs = input.transpose(0, 1) if batch_first else input
    if inputs.shape[0] == 0 or not stack.fits(kind, inputs[0]):
        return NotImplemented
    results = stack.run(kind, inputs, [], F.dropout)
    if autocast_dtype(input) is not None:
        results = _cast(
            results, _sample(kind.layer_kernel, _Blank(input, 0, 1), *stack.blank(), False)
        )
    output, *final = results
    return output.transpose(0, 1) if batch_first else output, *final


def _packed(kind: _Kind, stack: _Stack, data: Tensor, batch_sizes: Tensor) -> Any:
    if data.dim() != 2 or batch_sizes.dim() != 1 or _as_list(stack.hx)[0].dim() != 3:
        return NotImplemented
    packing = Packing(batch_sizes, _as_list(stack.hx)[0].shape[1], data)
    inputs = packing.pad(data)
    if not stack.fits(kind, inputs[0]):
        return NotImplemented

    def drop(padded: Tensor, rate: float) -> Tensor:
        return packing.pad(F.dropout(packing.pack(padded), rate))

    results = stack.run(kind, inputs, [packing.live[..., None]], drop)
    if autocast_dtype(data) is not None:

        def one_step(data: Tensor, *rest: Any) -> Any:
            return kind.layer_kernel(data, torch.ones(1, dtype=torch.int64, device="cpu"), *rest)

        results = _cast(results, _sample(one_step, _Blank(data, 0), *stack.blank()))
    output, *final = results
    return packing.pack(output), *final


def _cast(results: Tensors, sample: Tensor | Tensors) -> list[Tensor]:
    return [cast(part, like.dtype) for part, like in zip(results, _as_list(sample), strict=True)]


def _layer(kind: _Kind, *args: Any, **kwargs: Any) -> Any:
    second = args[1] if len(args) > 1 else kwargs.get("batch_sizes")
    packed = isinstance(second, Tensor) and second.dtype == torch.int64
    names: Sequence[str] = (
        ("data", "batch_sizes", *_Stack._fields)
        if packed
        else ("input", *_Stack._fields, "batch_first")
    )
    named = dict(zip(names, args, strict=False)) | kwargs
    stack = _Stack(*(named.pop(name) for name in _Stack._fields))
    return (_packed if packed else _padded)(kind, stack, **named)


def _only_own_weights(flatten: Callable[[nn.RNNBase], None]) -> Callable[[nn.RNNBase], None]:
    """cuDNN's layout needs the weights' addresses. Traced and swapped-in weights may have none."""

    def flatten_parameters(module: nn.RNNBase) -> None:
        swapped = any(not isinstance(weight, nn.Parameter) for weight in module.parameters())
        if not (tracing() or (swapped and is_active())):
            flatten(module)

    return flatten_parameters


patch(nn.RNNBase, "flatten_parameters", _only_own_weights)
for _kind in _KINDS:
    twin_of(_kind.layer_kernel)(partial(_layer, _kind))
    twin_of(_kind.cell_kernel)(partial(_cell, _kind))
