"""Stand-ins for the tensors among a function's arguments."""

from collections.abc import Container

from torch import Tensor

from gradgrad._trace.recorder import Recorder

# An inner axis this short is taken for coordinates, which a back end wants to know the number of.
_LONGEST_FIXED_AXIS = 3


def stand_in(
    recorder: Recorder, tensor: Tensor, *, dynamic: bool, varying: Container[int] = ()
) -> Tensor:
    """A placeholder like `tensor`. `varying` has short axes whose length is known to change."""
    shape = [
        recorder.shapes.sizes.new(size)
        if dynamic and size > 1 and (axis == 0 or size > _LONGEST_FIXED_AXIS or axis in varying)
        else size
        for axis, size in enumerate(tensor.shape)
    ]
    placeholder = recorder.placeholder(shape, tensor.dtype, tensor.device)
    return placeholder.requires_grad_(tensor.requires_grad)
