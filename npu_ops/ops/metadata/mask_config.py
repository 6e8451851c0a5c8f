"""What an attention mask looks like: as users say it, and as the kernels take it."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops._core.op import Arguments
from npu_ops.ops.metadata.calls import MASK_TYPES, MaskRule

MAX_ELEMENTS = 1 << 40
DTYPES = checks.STORED_DTYPES


@dataclass(frozen=True)
class BlockSparse:
    """A causal pattern of square blocks: those near the diagonal, and vertical stripes.

    Attributes:
        block_size: Tokens along a block's side.
        homo_head_pattern: If False, each head's stripes lie further left than the last head's.
        num_local_blocks: How many blocks a query sees, from its own leftwards.
        vertical_stride: One column of blocks in this many is a stripe.
        num_heads: If given, the mask has an axis of heads. Otherwise it is head 0's.
    """

    block_size: int
    homo_head_pattern: bool
    num_local_blocks: int
    vertical_stride: int
    num_heads: int | None = None

    def __post_init__(self) -> None:
        _numbers(self)


@dataclass(frozen=True)
class MaskConfig:
    """Asks `build_decoder_info` for a mask. The fields are `build_attention_mask`'s arguments.

    With `max_kv_len` the columns are the keys of kv_lens. Without, they are the queries themselves.
    """

    mask_type: str = "causal"
    _: KW_ONLY
    max_kv_len: int | None = None
    window: int | None = None
    block_sparse: BlockSparse | None = None
    dtype: torch.dtype = torch.bool

    def __post_init__(self) -> None:
        mask_rule(arguments_of(self))


def _numbers(pattern: BlockSparse) -> list[int]:
    return [
        checks.as_size("block_size", pattern.block_size, 1),
        int(checks.as_flag("homo_head_pattern", pattern.homo_head_pattern)),
        checks.as_size("num_local_blocks", pattern.num_local_blocks),
        checks.as_size("vertical_stride", pattern.vertical_stride, 1),
        checks.as_optional_size("num_heads", pattern.num_heads, 1) or 0,
    ]


def as_arguments(
    mask_type: object, max_kv_len: object, window: object, block_sparse: object, dtype: torch.dtype
) -> dict[str, Any]:
    """Check Python types, and return the registered ops' arguments."""
    checks.check_dtype("dtype", dtype, DTYPES)
    pattern = None
    if block_sparse is not None:
        pattern = _numbers(checks.as_instance("block_sparse", block_sparse, BlockSparse))
    return {
        "mask_type": checks.as_choice("mask_type", mask_type, MASK_TYPES),
        "max_kv_len": checks.as_optional_size("max_kv_len", max_kv_len),
        "window": checks.as_optional_size("window", window, 1),
        "block_sparse": pattern,
        "dtype": dtype,
    }


def arguments_of(mask: MaskConfig) -> dict[str, Any]:
    return as_arguments(mask.mask_type, mask.max_kv_len, mask.window, mask.block_sparse, mask.dtype)


def mask_rule(args: dict[str, Any]) -> MaskRule:
    checks.check_dtype("dtype", args["dtype"], DTYPES)
    kind, window = checks.as_choice("mask_type", args["mask_type"], MASK_TYPES), args["window"]
    block_sparse = args["block_sparse"]
    for name, value, user in (
        ("window", window, "sliding_window"),
        ("block_sparse", block_sparse, "block_sparse"),
    ):
        if kind == user and value is None:
            checks.refuse(name, f"a value for mask_type {kind}", None)
        if kind != user and value is not None:
            checks.refuse("mask_type", f"{user}, since {name} is given", kind)
    over_kv_lens = args["max_kv_len"] is not None
    if over_kv_lens and kind.startswith("bidirectional"):
        checks.refuse("mask_type", "a type that is defined over kv_lens", kind)

    if window is not None:
        return MaskRule(kind, over_kv_lens, window=checks.as_size("window", window, 1))
    if block_sparse is None:
        return MaskRule(kind, over_kv_lens)
    checks.check_size("block_sparse", len(block_sparse), 5, 5, "numbers")
    size, same_for_all, local, stride, heads = block_sparse
    BlockSparse(size, bool(same_for_all), local, stride, heads or None)  # checks them
    step = 0 if same_for_all else max(1, stride // max(heads, 1))
    return MaskRule(kind, over_kv_lens, 1, size, local, stride, step)


def mask_shape(requests: int, args: Arguments) -> tuple[int, ...]:
    max_q_len, max_kv_len, block_sparse = args.max_q_len, args.max_kv_len, args.block_sparse
    checks.check_between("max_q_len", max_q_len)
    checks.check_between("max_kv_len", max_kv_len)
    heads = 0 if block_sparse is None else block_sparse[-1]
    columns = max_q_len if max_kv_len is None else max_kv_len
    elements = requests * max(heads, 1) * max_q_len * columns
    checks.check_between("the mask's number of elements", elements, 0, MAX_ELEMENTS)
    return (requests, heads, max_q_len, columns) if heads else (requests, max_q_len, columns)


def with_heads(mask: Tensor) -> Tensor:
    return mask if mask.ndim == 4 else mask.unsqueeze(1)
