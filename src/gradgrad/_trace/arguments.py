"""Stand-ins for the tensors among a function's arguments."""

from collections.abc import Sequence

from torch import Tensor

from gradgrad._trace.recorder import Recorder

# An inner axis this short is taken for coordinates, which a back end wants to know the number of.
_LONGEST_FIXED_AXIS = 3
# With more axes than this, the inner ones are taken for those of an image.
_MOST_FREE_AXES = 3


def stand_in(
    recorder: Recorder, tensor: Tensor, *, dynamic: bool, before: Sequence[int] = ()
) -> Tensor:
    """A placeholder like `tensor`, whose shape was `before` in an earlier call.

    With `dynamic`, each axis that may be one of rows gets a symbolic size. It becomes a plain
    number again as soon as it meets one.
    """

    def may_be_rows(axis: int, size: int) -> bool:
        if axis == 0 or (len(before) == tensor.dim() and before[axis] != size):
            return True
        return size > _LONGEST_FIXED_AXIS and tensor.dim() <= _MOST_FREE_AXES

    shape = [
        recorder.shapes.sizes.new(size)
        if dynamic and size > 1 and may_be_rows(axis, size)
        else size
        for axis, size in enumerate(tensor.shape)
    ]
    placeholder = recorder.placeholder(shape, tensor.dtype, tensor.device)
    placeholder.requires_grad_(tensor.requires_grad)
    return placeholder if tensor.is_leaf else recorder.with_history(placeholder)
