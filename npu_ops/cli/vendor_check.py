"""Compares each emulated vendor operator with the real one, on a card."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import npu_ops
from npu_ops._progress import working
from npu_ops.backends.torch_npu import vendor
from npu_ops.cli.table import print_table
from npu_ops.compat.device.operators import OPERATORS, Operator
from npu_ops.compat.device.operators.samples import Sample, samples_of
from npu_ops.compat.torch_npu import _chip
from npu_ops.errors import ParametersInvalid
from npu_ops.formats.fp8 import as_indexable

_TOLERANCE = 0.03  # of a row's peak: a few roundings to bfloat16, or to int8 on the way
_NZ = 29
_PLANNERS = "indexer_metadata", "sharedkv_metadata"
_LIBRARIES = "vllm_ascend.vllm_ascend_C", "custom_ops", "custom_pypto", "sgl_kernel_npu"


def run() -> int:
    if reason := vendor.unusable() or (vendor.stand_in() and "torch_npu is the stand-in"):
        print(f"Nothing was checked, since that needs a card: {reason}.")
        return 1
    torch_npu, chip = sys.modules["torch_npu"], vendor.chip()
    torch_npu.npu.config.allow_internal_format = True
    _load_libraries()
    before, _chip.current = _chip.current, chip
    names, rows = sorted(name for name, x in OPERATORS.items() if chip.name in x.chips), []
    try:
        with working("Checking the vendor's operators") as at_step:
            for number, name in enumerate(names, 1):
                at_step(f"{name}, {number} of {len(names)}")
                rows.append((name, _outcome(name, OPERATORS[name])))
    finally:
        _chip.current = before
    virtual = "virtual " if getattr(torch_npu, "IS_VIRTUAL", False) else ""
    print(f"npu_ops {npu_ops.__version__}, torch {torch.__version__}, ", end="")
    print(f"torch_npu {torch_npu.__version__}, on a {virtual}{torch_npu.npu.get_device_name()}")
    print(f"The emulation followed {chip.label}.\n")
    print_table(("operator", "the card against the emulation"), rows)
    passed, failed = (sum(row[1].startswith(word) for row in rows) for word in ("ok", "FAILED"))
    print(f"\n{passed} ok, {failed} failed, {len(rows) - passed - failed} not run")
    return 1 if failed or not passed else 0


def _load_libraries() -> None:
    """Other projects' operators are checked where they are installed. Their imports fail freely."""
    with contextlib.suppress(Exception):
        importlib.import_module("vllm_ascend.utils").enable_custom_op()  # it finds their kernels
    for name in _LIBRARIES:
        with contextlib.suppress(Exception):
            importlib.import_module(name)


def _outcome(name: str, operator: Operator) -> str:
    # torch_npu loads the ATB library when one of its own functions first needs it.
    owner = sys.modules["torch_npu"] if operator.namespace == "atb" else None
    real = getattr(
        owner or getattr(torch.ops, operator.namespace), operator.name.split(".")[0], None
    )
    if real is None:
        return "not run: it is not installed"
    if not (samples := samples_of(name, vendor.chip().name)):
        return "not run: it needs several cards"
    compared, faults = 0, []
    for sample in samples:
        ours, theirs = _attempt(operator.__call__, sample, "cpu"), _attempt(real, sample, "npu")
        if isinstance(ours, ParametersInvalid) and isinstance(theirs, RuntimeError):
            continue
        compared += 1
        if isinstance(theirs, Exception):
            faults.append(f"{sample.label}: the card raised {_brief(theirs)}")
        elif isinstance(ours, Exception):
            faults.append(f"{sample.label}: the emulation raised {_brief(ours)}")
        elif found := _first_difference(name, ours, theirs):
            faults.append(f"{sample.label}: {found}")
    if faults:
        return "FAILED: " + "; ".join(faults)
    refused = f"; both refuse {len(samples) - compared}" * (compared < len(samples))
    return f"ok on {compared} of {len(samples)} samples{refused}"


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).replace('|', ' ').split())[:200]}"


def _attempt(function: Callable[..., Any], sample: Sample, device: str) -> Any:
    """Every result, and every argument afterwards, by name and on the CPU; or else the error."""

    @functools.cache  # one tensor may be given twice
    def moved(tensor: Tensor, nz: bool) -> Any:
        copy = tensor.to(device, copy=True)
        return sys.modules["torch_npu"].npu_format_cast(copy, _NZ) if nz else copy

    def placed(value: Any, nz: bool) -> Any:
        if isinstance(value, list):
            return [placed(each, nz) for each in value]
        return moved(value, nz) if isinstance(value, Tensor) else value

    try:
        nz = sample.nz if device == "npu" else ()
        given = {name: placed(value, name in nz) for name, value in sample.arguments.items()}
        if sample.plan is not None and device == "npu":
            namespace, _, twin = sample.plan.operator.partition("::")
            planning = {name: placed(x, False) for name, x in sample.plan.arguments.items()}
            given["metadata"] = getattr(getattr(torch.ops, namespace), twin)(**planning)
        results = function(**given)
        results = [results] if isinstance(results, Tensor) else results or []
        named = {f"result {i}": each for i, each in enumerate(results)} | given
        return {name: x.cpu() for name, x in named.items() if isinstance(x, Tensor)}
    except Exception as error:  # one failure must not hide the other rows
        return error


def _first_difference(operator: str, ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> str:
    if ours.keys() != theirs.keys():
        return f"only one side has {', '.join(sorted(ours.keys() ^ theirs.keys()))}"
    for name, expected in ours.items():
        got = theirs[name]
        if (got.shape, got.dtype) != (expected.shape, expected.dtype):
            kinds = (f"{x.dtype} {list(x.shape)}" for x in (got, expected))
            return f"{name} is {', not '.join(kinds)}"
        if name.startswith("result") and _is_unwritten(expected):
            continue
        if name == "metadata" or (name == "result 0" and operator.endswith(_PLANNERS)):
            continue  # the emulation's plans are its own
        selection = "indexer" in operator and name == "result 0" and got.dtype == torch.int32
        for wrong in [_missed(expected, got)] if selection else _wrong(expected, got):
            if wrong.any():
                return f"{name} differs in {int(wrong.sum())} of {wrong.numel()} places"
    return ""


def _is_unwritten(x: Tensor) -> bool:
    return bool((x.isnan() if x.is_floating_point() else x == -1).all())


def _missed(expected: Tensor, got: Tensor) -> Tensor:
    """The rows whose selections differ by more than a near tie explains. Order is not compared."""
    absent = (expected[..., None] != got[..., None, :]).all(-1)
    return absent.sum(-1) > max(2, expected.shape[-1] // 100)


def _wrong(expected: Tensor, got: Tensor) -> Iterator[Tensor]:
    if expected.dtype == torch.int8 and expected.shape[-1] == 656:
        views: Any = (npu_ops.packed_views(x, "ascend_mla") for x in (expected, got))
        for pair in zip(*views, strict=True):
            yield from _wrong(*pair)
    elif expected.itemsize == 1:  # fp8's neighbours are neighbouring bytes too
        yield (as_indexable(got).int() - as_indexable(expected).int()).abs() > 2
    elif not expected.is_floating_point():
        yield got != expected
    elif expected.numel():
        expected, got = expected.float(), got.float()
        unwritten = expected.isnan().all(-1, keepdim=True)
        peak = expected.abs().nan_to_num(0.0, 0.0).amax(-1, keepdim=True)
        yield (got != expected) & ~unwritten & ~((got - expected).abs() <= _TOLERANCE * peak)
