"""The lengths that the decoder ops take, and the sizes that follow from their values."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from npu_ops._core import checks, torch_private
from npu_ops._core.checks import INT32_MAX, Integers
from npu_ops._core.op import Sample, Sampler

MAX_REQUESTS = 1 << 24


def as_lengths(
    q_lens: Integers | None,
    kv_lens: Integers | None,
    max_q_len: int | None,
    batch_size: object,
    others: Iterable[object],
) -> tuple[Tensor, Tensor | None]:
    """Return both as tensors. What is made here goes to the device of the first tensor given."""
    like = q_lens
    if not isinstance(like, Tensor):
        like = next((each for each in (kv_lens, *others) if isinstance(each, Tensor)), None)
    queries = None if q_lens is None else checks.as_integers("q_lens", q_lens, like)
    keys = None if kv_lens is None else checks.as_integers("kv_lens", kv_lens, like)
    if batch_size is not None:
        batch_size = checks.as_size("batch_size", batch_size, 0, MAX_REQUESTS)
    elif queries is None and keys is not None:
        batch_size = keys.numel()

    if queries is None:
        if max_q_len is None:
            checks.refuse("max_q_len", "every request's length, since q_lens is None", None)
        if batch_size is None:
            checks.refuse("batch_size", "a size, since q_lens and kv_lens are None", None)
        device = None if like is None else like.device
        queries = torch.full((batch_size,), max_q_len, dtype=torch.int32, device=device)
    elif batch_size is not None and batch_size != queries.numel():
        checks.refuse("batch_size", f"{queries.numel()}, the size of q_lens", batch_size)
    return queries, keys


def check_lengths(name: str, lengths: Tensor, device: torch.device) -> None:
    checks.check_rank(name, lengths, 1, "[B]")
    checks.check_kind(name, lengths, checks.INDEX_DTYPES, device)
    checks.check_between(f"the size of {name}", lengths.shape[0], 0, MAX_REQUESTS)


def check_both(q_lens: Tensor, kv_lens: Tensor | None) -> None:
    check_lengths("q_lens", q_lens, q_lens.device)
    checks.check_tensor("kv_lens", kv_lens, q_lens.shape, checks.INDEX_DTYPES, q_lens.device)


def total(name: str, source: str, lengths: Tensor, longest: int | None) -> int:
    """Return the sum of `lengths`, for the argument `name` that was left out."""
    return _measure(name, source, lengths, longest, sum, torch.sum)


def longest(name: str, source: str, lengths: Tensor) -> int:
    """Return the largest of `lengths`, for the argument `name` that was left out."""
    return _measure(name, source, lengths, None, max, torch.max)


def _measure(
    name: str,
    source: str,
    lengths: Tensor,
    longest: int | None,
    in_python: Callable[[list[int]], int],
    in_graph: Callable[[Tensor], Tensor],
) -> int:
    if not lengths.is_cpu:
        checks.refuse(name, f"a size, since reading {source} would wait for {lengths.device}", None)
    if lengths.ndim != 1 or lengths.dtype not in checks.INDEX_DTYPES or lengths.is_sparse:
        check_lengths(source, lengths, lengths.device)
    if torch.compiler.is_compiling():
        learnt: int = in_graph(torch.cat([lengths, lengths.new_zeros(1)])).item()  # type: ignore[assignment]
        torch_private.assume_in_graph(learnt >= 0)
        return learnt

    values = lengths.tolist()
    size = in_python(values) if values else 0
    if not 0 <= size <= (INT32_MAX if longest is None else min(longest * len(values), INT32_MAX)):
        checks.check_lengths(source, lengths, INT32_MAX if longest is None else longest)
        checks.refuse(source, f"a sum that fits int32 (at most {INT32_MAX})", size)
    return size


def sample_lengths(sampler: Sampler) -> Sample:
    q_lens = torch.tensor(sampler.lengths(130, 0, 1, 7, most=9))
    kv_lens = torch.tensor(sampler.lengths(130, 5, 300, 3, most=50))
    return {"q_lens": q_lens, "kv_lens": kv_lens, "max_q_len": int(q_lens.max()) + 2}
