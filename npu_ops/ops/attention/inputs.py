"""sparse_attention's inputs: their checks and their canonical form."""

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops._core.checks import MAX_HEADS, MAX_WIDTH
from npu_ops._core.op import Arguments
from npu_ops.formats.keys import FLOAT_DTYPES, QUANTISED_DTYPES, STORED_DTYPES
from npu_ops.layout import check_layout, to_canonical
from npu_ops.ops.attention.calls import SparseCall
from npu_ops.ops.batch_inputs import check_capacity, check_key_layout, describe_batch


def check_and_convert(args: Arguments) -> SparseCall:
    """Return the call for sparse_attention's arguments. Its outputs are still to be set."""
    query = args.query
    key = args.key
    value = args.value
    layout = args.layout
    device = args.query.device
    query_rope, key_rope = args.query_rope, args.key_rope
    check_layout("query", query, layout)
    key_layout = check_key_layout(key, layout, args.block_table, "H")
    axis, key_axis = layout.index("N"), key_layout.index("N")
    heads, kv_heads = query.shape[axis], key.shape[key_axis]
    checks.check_size("query", heads, 1, MAX_HEADS, "heads")
    if kv_heads == 0 or heads % kv_heads:
        checks.refuse("key", f"a number of heads that divides the query's {heads}", kv_heads)

    query_rows, key_rows = tuple(query.shape[:-1]), tuple(key.shape[:-1])
    _check_rows("query", query, query_rows, FLOAT_DTYPES, device)
    checks.check_tensor("key", key, (*key_rows, query.shape[-1]), STORED_DTYPES, device)
    _check_rows("value", value, key_rows, STORED_DTYPES, device)
    _check_scale("key", key, args.key_scale)
    _check_scale("value", value, args.value_scale)
    if query_rope is not None and key_rope is not None:
        _check_rows("query_rope", query_rope, query_rows, FLOAT_DTYPES, device)
        checks.check_tensor(
            "key_rope", key_rope, (*key_rows, query_rope.shape[-1]), FLOAT_DTYPES, device
        )
    elif query_rope is not None or key_rope is not None:
        checks.refuse(
            "query_rope" if query_rope is None else "key_rope", "both ropes or neither", None
        )
    index_rows = *query_rows[:axis], kv_heads, *query_rows[axis + 1 :]
    indices = as_indices("indices", args.indices, index_rows, device)
    checks.check_tensor("sinks", args.sinks, (heads,), checks.WIDE_FLOAT_DTYPES, device)

    query, key = to_canonical(query, layout), to_canonical(key, key_layout)
    lengths = args.query_lens, args.key_lens, args.block_table
    batch = describe_batch(query, key, layout, *lengths, args.causal, None)
    check_capacity(batch.keys, "key")
    return SparseCall(
        batch=batch,
        query=query,
        query_rope=to_canonical(query_rope, layout),
        key=key,
        key_rope=to_canonical(key_rope, key_layout),
        value=to_canonical(value, key_layout),
        key_scale=to_canonical(args.key_scale, key_layout),
        value_scale=to_canonical(args.value_scale, key_layout),
        indices=to_canonical(indices, layout),
        sinks=args.sinks,
        scale=args.scale,
        out=query,
        lse=None,
        layout=layout,
        fast_rounding=args.rounding == "fast",
    )


def _check_rows(
    name: str,
    tensor: Tensor,
    rows: tuple[int, ...],
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
    least: int = 1,
    most: int = MAX_WIDTH,
) -> None:
    """Check all but the last axis against `rows`, and that one against its limits."""
    if tensor.shape[:-1] != rows:
        checks.refuse(name, f"shape [{', '.join(map(str, rows))}, any]", list(tensor.shape))
    checks.check_kind(name, tensor, dtypes, device)
    checks.check_size(name, tensor.shape[-1], least, most, "items in the last axis")


def as_indices(name: str, indices: Tensor, rows: tuple[int, ...], device: torch.device) -> Tensor:
    indices = checks.shaped_if_empty(indices, (*rows, 0))
    _check_rows(name, indices, rows, checks.INDEX_DTYPES, device, 0, checks.MAX_TOP_K)
    return indices


def check_scaled_if_codes(name: str, tensor: Tensor, scale_name: str, scale: Tensor | None) -> None:
    if (scale is None) == (tensor.dtype in QUANTISED_DTYPES):
        expected, got = ("a tensor", None) if scale is None else ("None", "a tensor")
        checks.refuse(scale_name, f"{expected}, since {name} is {tensor.dtype}", got)


def _check_scale(name: str, tensor: Tensor, scale: Tensor | None) -> None:
    check_scaled_if_codes(name, tensor, f"{name}_scale", scale)
    if scale is not None:
        _check_rows(
            f"{name}_scale", scale, tuple(tensor.shape[:-1]), checks.FLOAT_DTYPES, tensor.device
        )
        check_groups(f"{name}_scale", scale.shape[-1], tensor.shape[-1])


def check_groups(name: str, groups: int, width: int) -> None:
    if groups == 0 or width % groups:
        checks.refuse(name, f"a number of groups that divides the {width} channels", groups)
