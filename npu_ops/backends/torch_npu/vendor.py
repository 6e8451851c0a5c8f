"""The installed torch_npu: whether it works, its chip and CANN, and which operators they have."""

import functools
import importlib
import re
import sys
from typing import Any

import torch
from torch import Tensor

from npu_ops._core.torch_private import argument_names
from npu_ops.backends.ascend.chips import CANN_VERSIONS, CHIPS, Chip, chip_for
from npu_ops.backends.interface import KernelMissing
from npu_ops.formats import fp8

# torch_npu can be asked for neither; it says so when the operator is called.
_CANN_LACKS_IT = re.compile(r"aclnn\w+GetWorkspaceSize not (in|found)|check CANN version")
_lacking: dict[tuple[str, str], str] = {}


@functools.cache
def _import_failure() -> str | None:
    try:
        importlib.import_module("torch_npu")
    except Exception as error:  # without CANN, its import fails in several ways
        if isinstance(error, ModuleNotFoundError) and error.name == "torch_npu":
            return "torch_npu is not installed; the extra `npu` brings it"
        return f"torch_npu does not import: {' '.join(str(error).split())}"
    return None


def unusable() -> str | None:
    if sys.modules.get("torch_npu") is None and (reason := _import_failure()):
        return reason
    npu = sys.modules["torch_npu"].npu
    if not (stand_in() or npu.is_available()):
        return "torch_npu finds no device"
    try:
        version = npu.get_soc_version()
    except RuntimeError as error:
        return str(error)
    return None if _chip_of(version) else f"it knows A2, A3 and A5, not {npu.get_device_name()}"


def stand_in() -> str | None:
    return "stand-in" if getattr(sys.modules.get("torch_npu"), "IS_STAND_IN", False) else None


def detail() -> str:
    virtual = getattr(sys.modules["torch_npu"], "IS_VIRTUAL", False)
    return f"the vendor's operators, on {'a virtual ' * virtual}{chip().label}"


def chip() -> Chip:
    npu = sys.modules["torch_npu"].npu
    try:
        version = npu.utils.get_cann_version()
    except AttributeError:  # an old torch_npu
        version = ""
    return _limits(npu.get_soc_version(), version)


@functools.cache
def _limits(soc_version: int, cann_version: str) -> Chip:
    """Those of the newest CANN that we know and that is no newer; or else of the oldest."""
    found = _chip_of(soc_version)
    assert found is not None
    known = (each for each in CANN_VERSIONS if _numbers(each) <= _numbers(cann_version))
    return chip_for(found.name, max(known, key=_numbers, default=CANN_VERSIONS[0]))


def _numbers(version: str) -> list[int]:
    """Versions look like "9.1.0", "9.2.0-beta.1" or "8.3.RC1". An unknown one is ""."""
    return [int(each) for each in re.findall(r"\d+", version)[:2]]


def _chip_of(soc_version: int) -> Chip | None:
    return next((chip for chip in CHIPS.values() if soc_version in chip.soc_versions), None)


def to_float(tensor: Tensor) -> Tensor:
    """A chip can cast the formats that it quantises to."""
    by_table = fp8.is_fp8(tensor.dtype) and tensor.dtype not in chip().codes
    return fp8.decode(tensor) if by_table else tensor.float()


def to_fp8(values: Tensor, dtype: torch.dtype) -> Tensor:
    return (fp8.cast if dtype in chip().codes else fp8.encode)(values, dtype).view(dtype)


def _owner(operator: str) -> tuple[object, str]:
    """Another project's operator is named "namespace::name"."""
    namespace, _, name = operator.rpartition("::")
    return getattr(torch.ops, namespace) if namespace else sys.modules["torch_npu"], name


def defines(operator: str) -> bool:
    return hasattr(*_owner(operator))


def missing_reason(operator: str, variant: str = "") -> str | None:
    """`variant` is a keyword that only newer releases have, and that needs a newer kernel."""
    if not defines(operator):
        return f"this torch_npu has no {operator}"
    if variant and variant not in argument_names(getattr(torch.ops.npu, operator).default):
        return f"this torch_npu's {operator} has no {variant}"
    return _lacking.get((operator, "")) or _lacking.get((operator, variant))


def call(operator: str, *arguments: Any, variant: str = "", twin: str = "", **options: Any) -> Any:
    """`twin` is the suffix of a helper to call instead, without which the operator cannot run."""
    try:
        return getattr(*_owner(operator + twin))(*arguments, **options)
    except RuntimeError as error:
        if not _CANN_LACKS_IT.search(str(error)):
            raise
        cause = str(error).splitlines()[0]
        _lacking[operator, variant] = f"this CANN cannot run {operator}: {cause}"
        raise KernelMissing from error
