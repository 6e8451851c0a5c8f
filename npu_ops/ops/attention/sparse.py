"""sparse_attention."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from npu_ops import dispatch
from npu_ops._core import checks
from npu_ops._core import op as library
from npu_ops._core.checks import Integers
from npu_ops._core.op import Run
from npu_ops.layout import to_canonical
from npu_ops.ops.attention import inputs as sparse_inputs


@overload
def sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    indices: Integers,
    scale: float,
    *,
    return_lse: Literal[False] = False,
    **options: Any,
) -> Tensor: ...
@overload
def sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    indices: Integers,
    scale: float,
    *,
    return_lse: Literal[True],
    **options: Any,
) -> tuple[Tensor, Tensor]: ...
@overload
def sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    indices: Integers,
    scale: float,
    *,
    return_lse: bool,
    **options: Any,
) -> Tensor | tuple[Tensor, Tensor]: ...
def sparse_attention(  # type: ignore[misc]
    query: Tensor,
    key: Tensor,
    value: Tensor,
    indices: Integers,
    scale: float,
    *,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    query_lens: Integers | None = None,
    key_lens: Integers | None = None,
    block_table: Integers | None = None,
    layout: str = "BSND",
    causal: bool = True,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attend to the selected keys only.

    out = softmax(scale * (query . key + query_rope . key_rope)) @ value

    Args:
        query: [B, S, N, D], [B, N, S, D] or [T, N, D], in bfloat16, float16 or float32.
        key, value: [pages, page_size, H, D] with a `block_table`; otherwise laid out as the query.
            Floats, or int8 or float8_e4m3fn codes. Neighbouring query heads share one of the H
            heads. `value` has a width of its own, and may be `key` or a view of it.
        indices: The query's shape with H heads and D = k: positions in the request. -1 is skipped,
            and so is a position that `causal` hides. A repeated position counts twice.
        scale: The softmax scale.
        query_rope, key_rope: A second part of each, in floats.
        key_scale, value_scale: For codes: their tensor's shape, with D replaced by the number of
            equal groups of channels. If `value` is `key`, `key_scale` serves both.
        query_lens, key_lens, block_table, layout, causal: As for `lightning_indexer`.
        sinks: [N]: for each head, a logit that joins the softmax and has no value.
        return_lse: Also return the natural log of the softmax's denominator, without the sink, as
            float32 in the query's shape without D.
        out: Receives the result.
        backend: Forces a back end.

    Returns:
        The query's shape and dtype, with `value`'s width. A row with no key is 0, with lse -inf.

    Raises:
        ParametersInvalid: For a bad argument, before anything is written.
        BackendUnavailable: If a forced back end cannot serve the call.
    """
    return_lse = checks.as_flag("return_lse", return_lse)
    parts, integers = (
        (query_rope, key_rope, key_scale, value_scale),
        (query_lens, key_lens, block_table),
    )
    arguments = (
        *sparse_inputs.for_schema(
            query, key, value, indices, scale, parts, integers, layout, causal, sinks
        ),
        return_lse,
        dispatch.as_backend_name(backend),
    )
    if out is None:
        results = _op(*arguments)
    else:
        lse = query.new_empty(query.shape[:-1], dtype=torch.float32) if return_lse else None
        _op_into(checks.as_tensor("out", out), lse, *arguments)
        results = [out, lse]
    return (results[0], results[1]) if return_lse else results[0]


def _attend(
    run: Run, given_out: Tensor | None, given_lse: Tensor | None, *given: Any
) -> list[Tensor]:
    *shared, return_lse, backend = given
    call, query = sparse_inputs.check_and_convert(*shared), shared[0]
    shape = tuple(query.shape[:-1])
    out = library.output(
        "out", given_out, (*shape, call.value.shape[3]), query.dtype, query, shared
    )
    call = call._replace(out=to_canonical(out, call.layout))
    lse = None
    if return_lse:
        lse = library.output("lse", given_lse, shape, torch.float32, query, (given_out, *shared))
        call = call._replace(lse=to_canonical(lse, call.layout))
    run("sparse_attention", call, backend)
    out = library.deliver(out, given_out)
    return [out] if lse is None else [out, library.deliver(lse, given_lse)]


_ARGUMENTS = f"{sparse_inputs.SCHEMA}, bool return_lse=False, str? backend=None"
_op = library.register("sparse_attention", _ARGUMENTS, "Tensor[]", _attend, outs=2)
_op_into = library.register_into(
    "sparse_attention", "Tensor(a!) out, Tensor(b!)? lse", _ARGUMENTS, _attend
)
