"""Adds our indexer kernel to a PyPTO graph that a user traces."""

from collections.abc import Sequence
from typing import Any

from npu_ops._core import checks
from npu_ops.backends.pypto import runtime
from npu_ops.errors import BackendUnavailable, ParametersInvalid
from npu_ops.ops.indexer.configs import as_tiling, flattened

# Each argument's dtype and axes. The capital axes, and k, cannot be dynamic.
_KINDS: dict[str, tuple[str, tuple[str | int, ...]]] = {
    "idx_query": ("DT_INT8", ("tokens", "N", "D")),
    "idx_query_scale": ("DT_FP16", ("tokens", "N")),
    "idx_key_cache": ("DT_INT8", ("blocks", "BLOCK_SIZE", 1, "D")),
    "idx_key_scale": ("DT_FP16", ("blocks", "BLOCK_SIZE", 1)),
    "idx_weight": ("DT_FP16", ("tokens", "N")),
    "act_seq_key": ("DT_INT32", ("requests",)),
    "block_table": ("DT_INT32", ("requests", "entries")),
    "topk_res": ("DT_INT32", ("tokens", 1, "K")),
}


def lightning_indexer_decode_compute(
    idx_query: Any,
    idx_query_scale: Any,
    idx_key_cache: Any,
    idx_key_scale: Any,
    idx_weight: Any,
    act_seq_key: Any,
    block_table: Any,
    topk_res: Any,
    unroll_list: Sequence[int] | None = None,
    configs: object | None = None,
    selected_count: int = 2048,
) -> None:
    """Add our `lightning_indexer_decode` kernel to the PyPTO graph that is being traced.

    The arguments are that op's, as contiguous `pypto.Tensor`s with int32 lengths and table. The
    numbers of tokens, requests, blocks and table entries may be dynamic. Compile the graph with the
    runtime option `stitch_function_max_num` (we use 128), or its steps may run one at a time.

    Raises:
        ParametersInvalid: For a bad argument, or a shape that the kernel does not take.
        BackendUnavailable: Without pypto.
    """
    tiling = as_tiling(unroll_list, *flattened("configs", configs))
    k = checks.as_count("selected_count", selected_count)
    operands = idx_query, idx_query_scale, idx_key_cache, idx_key_scale, idx_weight
    tensors = dict(zip(_KINDS, (*operands, act_seq_key, block_table, topk_res), strict=True))
    if reason := runtime.unusable():
        raise BackendUnavailable(f"lightning_indexer_decode_compute needs pypto: {reason}")
    from npu_ops.backends.pypto import kernels
    from npu_ops.backends.pypto.indexer.selection import unsupported_shape
    from npu_ops.backends.pypto.kernels.indexer import decode_unflattened
    from npu_ops.backends.pypto.kernels.scoring import Inputs

    sizes: dict[str | int, int] = {1: 1, "K": k}
    for name, (dtype, axes) in _KINDS.items():
        if not isinstance(tensor := tensors[name], kernels.pypto.Tensor):
            checks.refuse(name, "a pypto.Tensor", type(tensor).__name__)
        if tensor.dtype.name != dtype:
            checks.refuse(name, f"dtype {dtype}", tensor.dtype.name)
        _check_shape(name, tensor.shape, axes, sizes)
    if sizes.get("tokens", 0) % sizes.get("requests", 1):
        expected = f"the same number of tokens for each of {sizes['requests']} requests"
        checks.refuse("idx_query", expected, f"{sizes['tokens']} tokens")
    if reason := unsupported_shape(sizes["N"], sizes["D"], sizes["BLOCK_SIZE"], k, tiling):
        raise ParametersInvalid(reason)
    *inputs, indices = tensors.values()
    decode_unflattened(Inputs(*inputs), indices, tiling)


def _check_shape(
    name: str, shape: list[Any], axes: tuple[str | int, ...], sizes: dict[str | int, int]
) -> None:
    """Check the static sizes against those seen so far, and add the new ones to `sizes`."""
    expected = f"shape [{', '.join(str(sizes.get(axis, axis)) for axis in axes)}]"
    if len(shape) != len(axes):
        checks.refuse(name, expected, shape)
    for axis, size in zip(axes, shape, strict=True):
        if not isinstance(size, int):
            if not str(axis).islower():
                checks.refuse(name, f"{expected} with a static {axis}", shape)
        elif sizes.setdefault(axis, size) != size:
            checks.refuse(name, expected, shape)
