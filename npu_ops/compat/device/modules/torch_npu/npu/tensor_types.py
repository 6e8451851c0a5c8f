"""The old names for a dtype on the card, such as `torch.npu.FloatTensor`."""

from typing import Any

import torch
from torch import Tensor


class _TensorType(type):
    on_host: Any

    def __call__(cls, *arguments: Any) -> Tensor:
        tensor: Tensor = cls.on_host(*arguments).to("npu")
        return tensor

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Tensor) and value.type() == cls.__name__


def _on_card(name: str) -> type:
    on_host = getattr(torch, name)
    # Tensor.type() reads the class's name.
    return _TensorType(f"torch.npu.{name}", (), {"on_host": on_host, "dtype": on_host.dtype})


_KINDS = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")
TENSOR_TYPES = {name: _on_card(name) for name in (f"{kind}Tensor" for kind in _KINDS)}
