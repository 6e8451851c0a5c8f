"""As much of torchvision as vllm-ascend imports. PyPI's wheel does not load with a CPU torch.

A text model calls none of it.
"""

import enum
import sys
from types import ModuleType
from typing import NoReturn

__version__ = "0"
__path__: list[str] = []


class InterpolationMode(enum.Enum):
    NEAREST, NEAREST_EXACT, BILINEAR, BICUBIC, BOX, HAMMING, LANCZOS = range(7)


def pil_to_tensor(image: object) -> NoReturn:
    raise NotImplementedError("pil_to_tensor: this torchvision is a stub")


for _path in (
    "io",
    "transforms",
    "transforms.functional",
    "transforms.v2",
    "transforms.v2.functional",
):
    _module = ModuleType(f"{__name__}.{_path}")
    vars(_module).update(InterpolationMode=InterpolationMode, pil_to_tensor=pil_to_tensor)
    _parent, _, _name = _module.__name__.rpartition(".")
    sys.modules[_module.__name__] = vars(sys.modules[_parent])[_name] = _module
