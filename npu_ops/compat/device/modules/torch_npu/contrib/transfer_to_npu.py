"""Importing this sends code that was written for CUDA to the NPU."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from npu_ops.compat.device import native, torch_private
from npu_ops.compat.device.modules.torch_npu import npu

_TAKE_A_DEVICE: dict[Any, str] = {
    torch: """
        arange as_tensor bartlett_window blackman_window empty empty_like empty_strided eye full
        full_like get_device_module hamming_window hann_window kaiser_window linspace load logspace
        normal ones ones_like rand rand_like randint randint_like randn randn_like randperm
        scalar_tensor set_default_device tensor tril_indices triu_indices zeros zeros_like
    """,
    torch.Tensor: "new_empty new_empty_strided new_full new_ones new_tensor new_zeros to",
    torch.nn.Module: "to to_empty",
    torch.autocast: "__init__",
    torch_private.device_context: "__init__",
    dist: "init_process_group new_group",
}


def _translated(value: Any) -> Any:
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("npu", value.index)
    if isinstance(value, str) and value.partition(":")[0] == "cuda":
        return value.replace("cuda", "npu").replace("nccl", "hccl")
    return "hccl" if isinstance(value, str) and value.lower() == "nccl" else value


def _redirected(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        translated = {name: _translated(value) for name, value in options.items()}
        return function(*map(_translated, arguments), **translated)

    return call


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, cls.__base__)


class _Generator(torch.Generator, metaclass=_AnyGenerator):
    def __new__(cls, device: Any = "cpu") -> "_Generator":
        return super().__new__(cls, _translated(device))  # type: ignore[call-arg]


def _transfer() -> None:
    native.require("torch_npu.contrib.transfer_to_npu")
    torch_private.list_factories()
    for owner, names in _TAKE_A_DEVICE.items():
        for name in names.split():
            setattr(owner, name, _redirected(getattr(owner, name)))
    for name in npu.__all__:
        ours = getattr(npu, name)
        if hasattr(torch.cuda, name):
            is_function = callable(ours) and not isinstance(ours, type)
            setattr(torch.cuda, name, _redirected(ours) if is_function else ours)
    for owner, theirs, name in (
        (torch.Tensor, "cuda", "npu"),
        (torch.Tensor, "is_cuda", "is_npu"),
        (torch.nn.Module, "cuda", "npu"),
        (dist, "is_nccl_available", "is_hccl_available"),
    ):
        ours = getattr(owner, name)
        setattr(owner, theirs, _redirected(ours) if callable(ours) else ours)
    vars(torch.cuda).update(CUDAGraph=npu.NPUGraph)
    vars(torch).update(Generator=_Generator)
    npu.utils.DEVICE_TYPES.add("cuda")


_transfer()
