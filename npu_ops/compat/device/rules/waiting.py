"""The table of ops that make the host wait for the card. None depends on the chip or on CANN."""

from collections.abc import Callable

from npu_ops.compat.device.rules.operands import is_mask, tensors
from npu_ops.compat.device.rules.rule import Arguments, Condition, Rule


def _when(names: str, applies: Callable[[Arguments], bool], reason: str) -> Condition:
    return Condition(reason, tuple(names.split()), lambda call: reason if applies(call) else None)


def _always(name: str, reason: str) -> Condition:
    return _when(name, lambda call: not call[name].is_cpu, reason)


def _transfers(call: Arguments) -> bool:
    return bool(call["self"].is_cpu != call["src"].is_cpu and call["self"].numel())


def _blocks(call: Arguments) -> bool:
    return _transfers(call) and not call["non_blocking"]


def _is_pageable(call: Arguments) -> bool:
    return _transfers(call) and not call["self" if call["self"].is_cpu else "src"].is_pinned()


def _is_staged(call: Arguments) -> bool:
    host = call["self" if call["self"].is_cpu else "src"]
    return _transfers(call) and (not host.is_contiguous() or host.numel() != call["self"].numel())


def _has_mask(call: Arguments) -> bool:
    return not call["self"].is_cpu and any(map(is_mask, tensors(call["indices"])))


def _assigns_through_mask(call: Arguments) -> bool:
    # The newest torch_npu turns this case into masked_fill_.
    values, indices = call["values"], list(tensors(call["indices"]))
    fills = values.is_cpu and values.numel() == len(indices) == 1 and not call["accumulate"]
    return _has_mask(call) and not fills


def _has_host_index(call: Arguments) -> bool:
    indices = tensors(call["indices"])
    return not call["self"].is_cpu and any(index.is_cpu and index.numel() for index in indices)


def _sums_repeats(call: Arguments) -> bool:
    return not call["repeats"].is_cpu and call["output_size"] is None


def _finds_range(call: Arguments) -> bool:
    return bool(not call["self"].is_cpu and call["min"] == call["max"] and call["self"].numel())


_SIZE = "the size of the result depends on values on the card"
_MASK = "a boolean mask is turned into indices, whose number depends on its values"
_FALLBACK = "torch_npu has no kernel for the op, and copies its tensors to the CPU to run it"
_COPY = "pytorch/torch_npu/csrc/aten/ops/op_api/CopyKernelOpApi.cpp"
_INDEX = "op-plugin/op_plugin/utils/AdvancedIndex.cpp"
_KERNELS = "op-plugin/op_plugin/config/op_plugin_functions.yaml"

# fmt: off
SYNCHRONISATIONS = (
    Rule("_local_scalar_dense", _always("self", "the host reads a value from the card"),
         "pytorch/torch_npu/csrc/aten/common/LocalScalarDenseNpu.cpp"),
    Rule("copy_", _when("self src non_blocking", _blocks,
                        "a copy between host and card blocks"), _COPY),
    Rule("copy_", _when("self src", _is_pageable,
                        "a non-blocking copy is from or to host memory that is not pinned"),
         "pytorch/torch_npu/csrc/core/npu/CachingHostAllocator.cpp"),
    Rule("copy_", _when("self src", _is_staged,
                        "a strided or broadcast host tensor is copied through memory that is not "
                        "pinned"), _COPY),
    Rule("equal", _always("self", "the host reads the result of the comparison"),
         "op-plugin/op_plugin/ops/opapi/EqualKernelNpuOpApi.cpp"),
    Rule("nonzero nonzero.out", _always("self", _SIZE),
         "op-plugin/op_plugin/ops/opapi/NonzeroKernelNpuOpApi.cpp"),
    Rule("masked_select masked_select.out", _always("self", _SIZE),
         "op-plugin/op_plugin/ops/opapi/MaskedSelectKernelNpuOpApi.cpp"),
    Rule("_unique", _always("self", _SIZE),
         "op-plugin/op_plugin/ops/opapi/_UniqueKernelNpuOpApi.cpp"),
    Rule("_unique2", _always("self", _SIZE),
         "op-plugin/op_plugin/ops/opapi/Unique2KernelNpuOpApi.cpp"),
    Rule("unique_dim", _always("self", _SIZE),
         "op-plugin/op_plugin/ops/opapi/UniqueDimKernelNpuOpApi.cpp"),
    Rule("unique_consecutive", _always("self", _SIZE),
         "op-plugin/op_plugin/ops/opapi/UniqueConsecutiveKernelNpuOpApi.cpp"),
    Rule("bincount", _always("self", _SIZE),
         "op-plugin/op_plugin/ops/opapi/BincountKernelNpuOpApi.cpp"),
    Rule("repeat_interleave.Tensor",
         _when("repeats output_size", _sums_repeats,
               "without output_size, the host reads the sum of the repeats"),
         "op-plugin/op_plugin/utils/KernelNpuOutputSize.cpp"),
    Rule("index.Tensor", _when("self indices", _has_mask, _MASK), _INDEX),
    Rule("_index_put_impl_",
         _when("self indices values accumulate", _assigns_through_mask, _MASK), _INDEX),
    Rule("index.Tensor _index_put_impl_",
         _when("self indices", _has_host_index, "an index on the host is copied to the card"),
         _INDEX),
    Rule("index_fill_.int_Tensor", _always("value", "the host reads the value to fill with"),
         "op-plugin/op_plugin/ops/opapi/IndexFillKernelNpuOpApi.cpp"),
    Rule("histc histc.out",
         _when("self min max", _finds_range, "with no range given, the host reads the extremes"),
         "op-plugin/op_plugin/ops/opapi/HistcKernelNpuOpApi.cpp"),
    Rule("normal.Tensor_Tensor normal.Tensor_Tensor_out normal.float_Tensor "
         "normal.float_Tensor_out",
         _always("std", "the host checks that no deviation is negative"),
         "op-plugin/op_plugin/ops/opapi/NormalKernelNpuOpApi.cpp"),
    Rule("_assert_async _assert_async.msg _int_mm _int_mm.out _logcumsumexp _logcumsumexp.out "
         "cauchy_ copysign.Tensor copysign_.Tensor copysign.out digamma digamma_ digamma.out "
         "fmax fmax.out fmin fmin.out frexp.Tensor_out geometric_ heaviside heaviside_ "
         "heaviside.out hypot hypot_ hypot.out index_reduce index_reduce_ index_reduce.out "
         "lcm lcm_ lcm.out lgamma lgamma_ lgamma.out log_normal_ mode nextafter nextafter_ "
         "nextafter.out nonzero_static nonzero_static.out poisson unique_dim_consecutive",
         _always("self", _FALLBACK), _KERNELS),
)
# fmt: on
