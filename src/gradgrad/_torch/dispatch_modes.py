"""The base of gradgrad's dispatch modes."""

from torch.utils._python_dispatch import TorchDispatchMode


class PlainDispatchMode(TorchDispatchMode):
    """PyTorch would wrap `__torch_dispatch__` for Dynamo, whose import takes a second."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False
