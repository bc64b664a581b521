"""Adding gradients to leaves as autograd's engine would, where nothing can tell them apart."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradgrad._torch.placeholders import PLAIN


def accumulate_directly(leaves: Sequence[Tensor], gradients: Sequence[Tensor]) -> bool:
    """Add each gradient to the `.grad` of its leaf, or change nothing and give `False`.

    The gradients are given away. Call this with function modes off.
    """
    before = []
    for x, gradient in zip(leaves, gradients, strict=True):
        # The node that adds to `.grad` holds its leaf. It exists only while a graph, or a wrapper
        # such as DistributedDataParallel, holds the node, and only then can it have hooks.
        if type(x) not in PLAIN or x._use_count() > 1 or not (x.is_leaf and x.requires_grad):  # type: ignore[attr-defined]
            return False
        if x._backward_hooks or x._post_accumulate_grad_hooks:
            return False
        if getattr(x, "grad_dtype", x.dtype) is not gradient.dtype or x.shape != gradient.shape:
            return False
        if (old := x.grad) is None:
            if not (x.is_contiguous() and gradient.is_contiguous()):
                return False
        elif type(old) is not Tensor or old.requires_grad or old.layout is not torch.strided:
            return False
        before.append(old)
    for x, gradient, old in zip(leaves, gradients, before, strict=True):
        if old is None and x.grad is None:
            x.grad = gradient
        else:
            x.grad.add_(gradient)  # type: ignore[union-attr]
    return True
