"""The vendor's private layouts, such as NZ. Here a format is a tag, and moves no data."""

import enum
from typing import Any

import torch
from torch import Tensor

from npu_ops.compat.device import native


class Format(enum.IntEnum):
    UNDEFINED = -1
    NCHW = 0
    NHWC = 1
    ND = 2
    NC1HWC0 = 3
    FRACTAL_Z = 4
    NC1HWC0_C04 = 12
    HWCN = 16
    NDHWC = 27
    FRACTAL_NZ = 29
    NCDHW = 30
    NDC1HWC0 = 32
    FRACTAL_Z_3D = 33
    NC = 35
    NCL = 47
    FRACTAL_NZ_C0_16 = 50
    FRACTAL_NZ_C0_32 = 51
    FRACTAL_NZ_C0_2 = 52
    FRACTAL_NZ_C0_4 = 53
    FRACTAL_NZ_C0_8 = 54

    def __str__(self) -> str:
        return self.name


def format_of(tensor: Tensor) -> int | None:
    """The tag of a kernel's argument, or None for a CPU tensor that stands for no npu tensor."""
    if not native.is_loaded or (tensor.is_cpu and not native.controls.inside_kernel()):
        return None
    tag: int | None = native.controls.get_format(tensor)
    return Format.ND if tag is None else tag


def get_npu_format(tensor: Tensor) -> Format:
    if tensor.device.type != "npu":
        raise RuntimeError(f"self: expected an npu tensor, got one on {tensor.device}")
    tag = native.controls.get_format(tensor)
    plain = {4: Format.NCHW, 5: Format.NCDHW}.get(tensor.ndim, Format.ND)
    return plain if tag is None else Format(tag)


def _as_format(value: int | Tensor) -> Format:
    if isinstance(value, Tensor):
        return get_npu_format(value)
    if value not in list(Format):
        raise RuntimeError(f"acl_format: expected a number in torch_npu.Format, got {value}")
    return Format(value)


def _cast(tensor: Tensor, acl_format: int | Tensor, *dtypes: int | None) -> Tensor:
    wanted = _as_format(acl_format)
    if get_npu_format(tensor) == wanted:
        return tensor
    copy = tensor.clone(memory_format=torch.contiguous_format)
    native.controls.set_format(copy, wanted)
    return copy


def _cast_in_place(tensor: Tensor, acl_format: int, *dtypes: int | None) -> Tensor:
    wanted = _as_format(acl_format)
    if get_npu_format(tensor) != wanted:
        native.controls.set_format(tensor, wanted)
    return tensor


def _empty(size: list[int], acl_format: int = 2, **options: Any) -> Tensor:
    options.pop("base_addr_aligned_kb", None)
    tensor = torch.empty(size, **{"device": "npu", **options})
    return _cast_in_place(tensor, acl_format)


def register() -> list[str]:
    """Return the names of the operators."""
    dtypes = "int? customize_dtype=None, int? input_dtype=None"
    operators: dict[str, Any] = {
        "get_npu_format(Tensor self) -> int": get_npu_format,
        f"npu_format_cast(Tensor self, int acl_format, {dtypes}) -> Tensor": _cast,
        f"npu_format_cast.Tensor(Tensor self, Tensor dst, {dtypes}) -> Tensor": _cast,
        f"npu_format_cast_.acl_format(Tensor(a!) self, int acl_format, {dtypes}) -> Tensor(a!)": (
            _cast_in_place
        ),
        f"npu_format_cast_(Tensor(a!) self, Tensor src, {dtypes}) -> Tensor(a!)": (
            lambda tensor, source, *_: tensor.copy_(source)
        ),
        "empty_with_format(int[] size, *, ScalarType? dtype=None, Layout? layout=None, "
        "Device? device=None, bool? pin_memory=None, int acl_format=2, "
        "int? base_addr_aligned_kb=None) -> Tensor": _empty,
    }
    library = native.library("npu")
    for schema, function in operators.items():
        library.define(schema)
        library.impl(schema.partition("(")[0], function, "CompositeImplicitAutograd")
    return ["npu_format_cast", "npu_format_cast_", "empty_with_format"]
