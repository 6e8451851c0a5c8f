"""build_attention_mask."""

import torch
from torch import Tensor

from npu_ops import dispatch
from npu_ops._core import checks
from npu_ops._core import op as library
from npu_ops._core.checks import Integers
from npu_ops._core.op import Run
from npu_ops.ops.metadata import lengths as decoder_lengths
from npu_ops.ops.metadata import mask_config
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
    queries, keys = decoder_lengths.as_lengths(q_lens, kv_lens, rows, batch_size, (out,))
    if rows is None:
        rows = decoder_lengths.longest("max_q_len", "q_lens", queries)
    kind, columns, *options = mask_config.as_arguments(
        mask_type, max_kv_len, window, block_sparse, dtype
    )
    if columns is None and keys is not None:
        columns = decoder_lengths.longest("max_kv_len", "kv_lens", keys)

    arguments = queries, keys, rows, kind, columns, *options, dispatch.as_backend_name(backend)
    if out is None:
        mask: Tensor = _op(*arguments)
        return mask
    _op_into(checks.as_tensor("out", out), *arguments)
    return out


def _mask(
    run: Run,
    out: Tensor | None,
    q_lens: Tensor,
    kv_lens: Tensor | None,
    max_q_len: int,
    mask_type: str,
    max_kv_len: int | None,
    window: int | None,
    block_sparse: list[int] | None,
    dtype: torch.dtype,
    backend: str | None,
) -> Tensor:
    decoder_lengths.check_both(q_lens, kv_lens)
    if kv_lens is None and max_kv_len is not None:
        checks.refuse("kv_lens", "lengths, since max_kv_len is given", None)
    if kv_lens is not None and max_kv_len is None:
        checks.refuse("max_kv_len", "a size, since kv_lens is given", None)
    checks.check_dtype("dtype", dtype, mask_config.DTYPES)
    rule = mask_config.mask_rule(mask_type, max_kv_len, window, block_sparse)
    shape = mask_config.mask_shape(q_lens.shape[0], max_q_len, max_kv_len, block_sparse)

    mask = library.output("out", out, shape, dtype, q_lens, (q_lens, kv_lens))
    outputs = DecoderInfo(mask=mask_config.with_heads(mask.detach()))
    call = DecoderCall(outputs, q_lens.device, q_lens, kv_lens, max_q_len, mask=rule)
    run("build_attention_mask", call, backend)
    return library.deliver(mask, out)


_ARGUMENTS = (
    f"Tensor q_lens, Tensor? kv_lens, SymInt max_q_len, {mask_config.SCHEMA}, str? backend=None"
)
_op = library.register("build_attention_mask", _ARGUMENTS, "Tensor", _mask, outs=1)
_op_into = library.register_into("build_attention_mask", "Tensor(a!) out", _ARGUMENTS, _mask)
