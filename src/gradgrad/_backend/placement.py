"""Where the nodes of a CUDA graph run, and which of them a capture would get wrong."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradgrad._backend.hoist import EveryStep, summed_products
from gradgrad._ir.graph import Graph, Loop, Node, Value, is_random, map_values

aten = torch.ops.aten

# Beside elementwise operators and views, these only launch kernels. One that waits for the device
# would break a capture, and leave PyTorch's allocator and generators unusable.
_LAUNCHES_ONLY = frozenset(
    """
    mm addmm bmm baddbmm mv addmv dot convolution convolution_backward
    sum mean prod amax amin max min argmax argmin any all var std var_mean linalg_vector_norm
    logsumexp cumsum _softmax _log_softmax _softmax_backward_data _log_softmax_backward_data
    cat stack flip roll repeat tril triu diag_embed constant_pad_nd copy _to_copy _unsafe_view fill
    zero slice_backward select_backward diagonal_backward slice_scatter select_scatter
    diagonal_scatter index index_put index_select index_add gather scatter scatter_add
    embedding embedding_dense_backward
    empty zeros ones full eye arange linspace scalar_tensor empty_like zeros_like ones_like
    full_like new_empty new_zeros new_ones new_full _efficientzerotensor
    rand randn rand_like randn_like uniform normal_functional bernoulli native_dropout
    native_dropout_backward _assert_async
    gelu gelu_backward silu_backward mish mish_backward softplus softplus_backward elu elu_backward
    leaky_relu leaky_relu_backward hardtanh hardtanh_backward glu glu_backward
    mse_loss mse_loss_backward nll_loss_forward nll_loss_backward
    native_layer_norm native_layer_norm_backward native_group_norm native_group_norm_backward
    avg_pool2d avg_pool2d_backward max_pool2d_with_indices max_pool2d_with_indices_backward
    """.split()  # noqa: SIM905
)


def sent(scalar: Tensor, device: torch.device) -> Tensor:
    """An operator: a CPU scalar on `device`. A copy would wait for the device; a fill does not."""
    return torch.full((), scalar.item(), dtype=scalar.dtype, device=device)


def devices_of(node: Node) -> set[torch.device]:
    return {value.device for part in _parts(node) for value in (*part.reads(), *_results(part))}


def _results(node: Node) -> list[Value]:
    return [value for value in node.results if value]


def _parts(node: Node) -> Iterator[Node]:
    """`node`, and the nodes inside it."""
    yield node
    if isinstance(node.op, Loop | EveryStep):
        for inner in (node.op.body if isinstance(node.op, Loop) else node.op.graph).nodes:
            yield from _parts(inner)


def with_scalars_sent(graph: Graph) -> Graph:
    """A kernel takes a CPU scalar by value, so a capture would keep the first. Send it instead."""
    nodes: list[Node] = []
    copies: dict[tuple[Value, torch.device], Value] = {}

    def on(device: torch.device, value: Value) -> Value:
        if value.shape or value.device.type != "cpu":
            return value
        if (value, device) not in copies:
            copies[value, device] = copy = replace(value, device=device)
            nodes.append(Node(sent, (value, device), {}, (copy,)))
        return copies[value, device]

    for node in graph.nodes:
        results = _results(node)
        if isinstance(node.op, Loop):
            node = replace(node, op=replace(node.op, body=with_scalars_sent(node.op.body)))
        elif _is_aten(node) and results and (home := results[0].device).type == "cuda":
            args, kwargs = map_values(lambda value: on(home, value), (node.args, node.kwargs))
            node = Node(node.op, args, kwargs, node.results)
        nodes.append(node)
    return replace(graph, nodes=nodes)


def host_first(graph: Graph) -> Graph:
    """Moves to the front what the CPU can do at once, so that it cuts the GPU's work nowhere."""
    ready, first, rest = {*graph.inputs, *graph.constants}, [], []
    for node in graph.nodes:
        is_pure = (_is_aten(node) and not is_random(node)) or node.op in (sent, torch.scalar_tensor)
        on_host = any(device.type == "cpu" for device in devices_of(node))
        if is_pure and on_host and ready.issuperset(node.reads()):
            ready.update(_results(node))
            first.append(node)
        else:
            rest.append(node)
    return replace(graph, nodes=first + rest)


def _is_aten(node: Node) -> bool:
    return getattr(node.op, "namespace", None) == "aten"


def obstacle(node: Node) -> str | None:
    """Why `node` cannot be part of a CUDA graph, if it cannot."""
    devices = devices_of(node)
    if len(devices) != 1 or next(iter(devices)).type != "cuda":
        return f"it works on {' and '.join(sorted(map(str, devices))) or 'the host'}"
    for part in _parts(node):
        if part.kwargs.get("generator") is not None:
            return "it draws from a generator of its own"
        if not _only_launches(part):
            return f"{getattr(part.op, '__name__', part.op)} may wait for the device"
    return None


def _only_launches(node: Node) -> bool:
    op: Any = node.op
    if not _is_aten(node):
        return isinstance(op, Loop | EveryStep) or op in (summed_products, torch.scalar_tensor)
    name = op.overloadpacket.__name__
    if name in ("index", "index_put"):
        # Indexing by a mask counts its entries on the host.
        return all(i is None or i.dtype in (torch.int32, torch.int64) for i in node.args[1])
    if name in ("masked_fill", "fill") and len(node.reads()) > 1 + (name == "masked_fill"):
        return False  # The host reads the value that it fills with.
    return op.is_view or torch.Tag.pointwise in op.tags or name in _LAUNCHES_ONLY
