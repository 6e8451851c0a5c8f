"""A padded batch's attention mask."""

from collections.abc import Iterator

import torch
from torch import Tensor

from npu_ops import dispatch
from npu_ops._core import checks
from npu_ops._core.annotations import Size
from npu_ops._core.checks import Integers
from npu_ops._core.op import Arguments, Outputs, Sample, Sampler, op, samples
from npu_ops.ops.metadata import lengths, mask_config
from npu_ops.ops.metadata.calls import DecoderCall, DecoderInfo
from npu_ops.ops.metadata.mask_config import BlockSparse


def build_attention_mask(
    q_lens: Integers | None,
    kv_lens: Integers | None = None,
    *,
    mask_type: str = "causal",
    max_q_len: int | None = None,
    max_kv_len: int | None = None,
    window: int | None = None,
    block_sparse: BlockSparse | None = None,
    dtype: torch.dtype = torch.bool,
    batch_size: int | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Return a padded batch's mask: 1 where a query may attend to a key, and 0 elsewhere.

    Args:
        q_lens: [B]: each request's new tokens. None means `max_q_len` for all.
        kv_lens: [B]: its cached and new tokens. The queries are then the last of these keys.
            Without it, the keys are the queries themselves.
        mask_type: padding, causal, sliding_window, bidirectional, bidirectional_glm or
            block_sparse. The two bidirectional types take no `kv_lens`.
        max_q_len: The number of rows. On the CPU it defaults to the largest of `q_lens`.
        max_kv_len: The number of columns with `kv_lens`, likewise.
        window: For sliding_window: how many keys a query sees, itself included.
        block_sparse: For block_sparse: the pattern.
        dtype: bool, or an integer, float or fp8 type.
        batch_size: B, where there are no lengths to tell it.
        out: Receives the mask.
        backend: Forces a back end.

    Returns:
        [B, rows, columns], or [B, heads, rows, columns] if `block_sparse` has `num_heads`.

    Raises:
        ParametersInvalid: For a bad argument.
        BackendUnavailable: If a forced back end cannot serve the call.
    """
    rows = checks.as_optional_size("max_q_len", max_q_len)
    queries, keys = lengths.as_lengths(q_lens, kv_lens, rows, batch_size, (out,))
    if rows is None:
        rows = lengths.longest("max_q_len", "q_lens", queries)
    mask = mask_config.as_arguments(mask_type, max_kv_len, window, block_sparse, dtype)
    if mask["max_kv_len"] is None and keys is not None:
        mask["max_kv_len"] = lengths.longest("max_kv_len", "kv_lens", keys)
    out, backend = checks.as_optional_tensor("out", out), dispatch.as_backend_name(backend)
    return _build_attention_mask(queries, keys, rows, **mask, out=out, backend=backend)


def _prepare(args: Arguments, outputs: Outputs) -> DecoderCall:
    q_lens, kv_lens = args.q_lens, args.kv_lens
    lengths.check_both(q_lens, kv_lens)
    if kv_lens is None and args.max_kv_len is not None:
        checks.refuse("kv_lens", "lengths, since max_kv_len is given", None)
    if kv_lens is not None and args.max_kv_len is None:
        checks.refuse("max_kv_len", "a size, since kv_lens is given", None)
    rule = mask_config.mask_rule(vars(args))
    mask = outputs.allocate("out", mask_config.mask_shape(q_lens.shape[0], args), args.dtype)
    out = DecoderInfo(mask=mask_config.with_heads(mask.detach()))
    return DecoderCall(out, q_lens.device, q_lens, kv_lens, args.max_q_len, mask=rule)


@op(_prepare, internal=True)
def _build_attention_mask(
    q_lens: Tensor,
    kv_lens: Tensor | None,
    max_q_len: Size,
    mask_type: str,
    max_kv_len: Size | None,
    window: int | None,
    block_sparse: list[int] | None,
    dtype: torch.dtype,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """The registered op, once every size is known."""


@samples(build_attention_mask)
def _samples(sampler: Sampler) -> Iterator[Sample]:
    over_keys = lengths.sample_lengths(sampler) | {"max_kv_len": 300}
    square = over_keys | {"kv_lens": None, "max_kv_len": None}
    pattern = BlockSparse(sampler.size(16), False, 2, 4, num_heads=3)
    yield square | {"mask_type": "padding", "dtype": torch.int32}
    yield over_keys | {"mask_type": "causal"}
    yield over_keys | {"mask_type": "sliding_window", "window": 20, "dtype": torch.float16}
    yield square | {
        "mask_type": sampler.pick("bidirectional", "bidirectional_glm"),
        "dtype": torch.float32,
    }
    yield over_keys | {"mask_type": "block_sparse", "block_sparse": pattern}
