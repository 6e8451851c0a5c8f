"""The chip that the stand-in plays, and what its operators share."""

import os
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

import npu_ops
from npu_ops._core import checks
from npu_ops._core.constraints import unsupported
from npu_ops.backends.ascend.chips import Chip
from npu_ops.compat import _errors
from npu_ops.errors import ParametersInvalid
from npu_ops.formats import quantised as formats

current: Chip | None = None
[_HIFLOAT8_NUMBER] = formats.FORMATS[formats.HIFLOAT8].numbers


def enforce(reason: str | None) -> None:
    if reason is not None:
        raise ParametersInvalid(reason)


def require(name: str, value: object, choices: Collection[object]) -> None:
    """Enforce a limit, if a chip is named."""
    if current is not None:
        enforce(current.first_limit(unsupported(name, value, choices)))


def require_int32(name: str, value: object) -> None:
    if current is not None and value is not None:
        require(name, checks.as_tensor(name, value).dtype, (torch.int32,))


def has_cann() -> bool:
    """Some limits apply only then, since code that names a chip alone has always passed them."""
    return current is not None and current.cann is not None


def require_no_gaps(operator: str, paged: bool, **caches: Tensor | None) -> None:
    if current is None or operator not in current.refuses_gaps:
        return
    expected = "contiguous pages" if paged else "a contiguous tensor"
    for name, cache in caches.items():
        if cache is not None and not (cache[:1] if paged and cache.ndim else cache).is_contiguous():
            got = f"shape {list(cache.shape)} with strides {list(cache.stride())}"
            enforce(current.first_limit(f"{name}: expected {expected}, got {got}"))


def tensors(**given: object) -> dict[str, Any]:
    return {name: checks.as_tensor(name, value) for name, value in given.items()}


def page_size(inputs: dict[str, Any]) -> int | None:
    """Also refuse an empty query or key, as a chip does."""
    for name in ("query", "key"):
        checks.check_least_rank(name, inputs[name], 3, "[..., N, D]")
        if inputs[name].numel() == 0:
            checks.refuse(name, "a tensor that is not empty", f"shape {list(inputs[name].shape)}")
    return None if inputs["block_table"] is None else int(inputs["key"].shape[1])


def decoded(name: str, number: int | None, tensor: Tensor) -> Tensor:
    """hifloat8 comes as uint8, and is the only dtype that has to be named. bfloat16 holds it."""
    stored = tensor.dtype == formats.HIFLOAT8
    enforce(unsupported(name, number, (_HIFLOAT8_NUMBER if stored else None,)))
    if not stored:
        return tensor
    one = tensor.new_ones(1, 1, dtype=torch.float32)
    row, size = tensor.reshape(1, -1), max(1, tensor.numel())
    flat = npu_ops.block_dequant(
        row, one, col_block_size=size, dtype=torch.bfloat16, backend="reference"
    )
    return flat.view(tensor.shape)


def renaming(names: Mapping[str, str]) -> AbstractContextManager[None]:
    """The vendor's lengths are cumulative."""
    ends = "per-request (not cumulative) lengths that sum to", "an end of"
    return _errors.renaming(names, ends, ("a sum of ", ""))


def has_values(tensor: Tensor) -> bool:
    """Whether it can be read now: it is not being traced, and no device would have to finish."""
    return not torch.compiler.is_compiling() and type(tensor) is Tensor and tensor.is_cpu


def backend() -> str | None:
    """The Ascend back ends call the stand-in, which must not call them back."""
    forced = os.environ.get("NPU_OPS_BACKEND", "").strip().lower()
    return "reference" if forced in ("torch_npu", "pypto") else None
