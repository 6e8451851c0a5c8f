"""Random inputs of the indexer. npu_ops.testing exports the two builders."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops._core.op import Sample, Sampler
from npu_ops.formats import mxfp4
from npu_ops.formats.keys import MXFP4
from npu_ops.layout import LAYOUTS, to_canonical
from npu_ops.ops.indexer.inputs import DTYPES, FORMATS

# lightning_indexer_decode's tensors, with lightning_indexer's names for them.
DECODE_NAMES = {
    "idx_query": "query",
    "idx_query_scale": "query_scale",
    "idx_key_cache": "key",
    "idx_key_scale": "key_scale",
    "idx_weight": "weights",
    "act_seq_key": "key_lens",
    "block_table": "block_table",
}


def indexer_inputs(
    key_lens: Sequence[int],
    query_lens: Sequence[int] | int = 1,
    *,
    heads: int = 64,
    head_dim: int = 128,
    dtype: torch.dtype = torch.int8,
    layout: str = "BSND",
    page_size: int | None = 128,
    seed: int = 0,
    device: torch.device | str = "cpu",
) -> dict[str, Any]:
    """Return random keyword arguments for `lightning_indexer` and `lightning_indexer_scores`.

    Pages are shuffled, and table entries past a request's length are -1; `page_size=None` gives
    dense keys. int8 covers its whole range, and uint8 means MXFP4. The 8-bit dtypes come with
    scales, and weights have both signs.
    """
    layout = checks.as_choice("layout", layout, LAYOUTS)
    if isinstance(query_lens, int):
        query_lens = [query_lens] * len(key_lens)
    if len(query_lens) != len(key_lens):
        checks.refuse("query_lens", f"{len(key_lens)} lengths, like key_lens", len(query_lens))
    for name, lens in (("key_lens", key_lens), ("query_lens", query_lens)):
        if min(lens, default=0) < 0:
            checks.refuse(name, "lengths of 0 or more", list(lens))
    checks.check_dtype("dtype", dtype, FORMATS)
    is_mxfp4 = dtype == MXFP4.storage_dtype
    if is_mxfp4 and head_dim % mxfp4.GROUP:
        checks.refuse("head_dim", f"a multiple of {mxfp4.GROUP}, since uint8 means MXFP4", head_dim)
    if page_size is not None and page_size < 1:
        checks.refuse("page_size", "None or a positive integer", page_size)
    random = torch.Generator().manual_seed(seed)
    source: dict[str, Any] = {"generator": random, "device": "cpu"}

    def token_shape(lens: Sequence[int], heads: int) -> tuple[int, ...]:
        longest = max(lens, default=0)
        if layout == "TND":
            return sum(lens), heads
        return (len(lens), longest, heads) if layout == "BSND" else (len(lens), heads, longest)

    def values(shape: tuple[int, ...]) -> Tensor:
        if is_mxfp4:
            return torch.randint(0, 256, (*shape, head_dim // 2), dtype=dtype, **source)
        if dtype == torch.int8:
            return torch.randint(-128, 128, (*shape, head_dim), dtype=dtype, **source)
        return torch.randn(*shape, head_dim, dtype=torch.float32, **source).to(dtype)

    def scales(shape: tuple[int, ...]) -> Tensor:
        if is_mxfp4:
            exponents = torch.randint(124, 127, (*shape, *MXFP4.scale_axes(head_dim)), **source)
            return exponents.to(torch.uint8).view(torch.float8_e8m0fnu)
        near_one = torch.rand(shape, dtype=torch.float32, **source) + 0.5
        return (near_one / 64).half() if dtype == torch.int8 else near_one

    tensors = {}
    if page_size is None:
        key_shape = token_shape(key_lens, 1)
    else:
        counts = torch.tensor([-(-n // page_size) for n in key_lens], device="cpu").long()
        used = torch.arange(max(counts.tolist(), default=0), device="cpu") < counts[:, None]
        pages = torch.randperm(int(counts.sum()), dtype=torch.int32, **source)
        tensors["block_table"] = pages.new_full(used.shape, -1).masked_scatter(used, pages)
        key_shape = (len(pages), page_size, 1)

    query_shape = token_shape(query_lens, heads)
    weights = torch.randn(query_shape, dtype=torch.float32, **source)
    tensors["weights"] = weights.half() if dtype == torch.int8 else weights
    tensors["query"], tensors["key"] = values(query_shape), values(key_shape)
    if dtype.itemsize == 1:
        tensors["query_scale"], tensors["key_scale"] = scales(query_shape), scales(key_shape)
    tensors["query_lens"] = torch.tensor(query_lens, dtype=torch.int32)
    tensors["key_lens"] = torch.tensor(key_lens, dtype=torch.int32)
    return {name: tensor.to(device) for name, tensor in tensors.items()} | {"layout": layout}


def decode_inputs(inputs: dict[str, Any]) -> dict[str, Any]:
    """Rename paged int8 TND `indexer_inputs` as keyword arguments of `lightning_indexer_decode`."""
    if inputs["layout"] != "TND" or "block_table" not in inputs or "key_scale" not in inputs:
        checks.refuse("inputs", "paged int8 inputs in the TND layout", inputs["layout"])
    if len(inputs["query_lens"].unique()) > 1:
        checks.refuse("inputs", "equal query_lens", inputs["query_lens"].tolist())
    return {name: inputs[source] for name, source in DECODE_NAMES.items()}


def scoring_samples(sampler: Sampler) -> Iterator[Sample]:
    """V3.2's shape on pages and on dense keys, and an odd one, for each dtype and rounding."""
    kinds = [(dtype, "fp32") for dtype in DTYPES] + [(torch.int8, "ascend")]
    for seed, (dtype, rounding) in enumerate(kinds):
        for page_size, heads, width in ((128, 64, 128), (None, 64, 128), (None, 5, 37)):
            sample = indexer_inputs(
                sampler.lengths(2500, 0, 131, most=150),
                sampler.lengths(2, 1, 3, most=3),
                heads=sampler.size(heads, most=17),
                head_dim=sampler.size(width),
                dtype=dtype,
                layout=sampler.pick(LAYOUTS[seed % 3], *LAYOUTS),
                page_size=page_size and sampler.size(page_size, most=16),
                seed=seed,
            )
            if width == 37:
                shape = to_canonical(sample["query"], sample["layout"]).shape[:2]
                ranges = torch.randint(0, 140, (*shape, 2), generator=sampler.generator)
                sample["key_ranges"] = ranges[0] if sample["layout"] == "TND" else ranges
            yield sample | {"rounding": rounding, "causal": sampler.pick(True, False)}
    yield from _compressed_samples(sampler)


def _compressed_samples(sampler: Sampler) -> Iterator[Sample]:
    """V4's shape: one key for every four tokens, and a last group that is unfinished."""
    for dtype in (MXFP4.storage_dtype, torch.int8):
        sample = indexer_inputs(
            sampler.lengths(700, 0, 131, most=150),
            sampler.lengths(6, 1, 3, most=6),
            heads=sampler.size(64, most=17),
            head_dim=sampler.size(128, multiple=mxfp4.GROUP, most=3),
            dtype=dtype,
            layout=sampler.pick("TND", *LAYOUTS),
            page_size=sampler.pick(128, 5, None),
        )
        ratio = sampler.pick(4, 3)
        sample["key_lens"] = sample["key_lens"] * ratio + 2
        yield sample | {"compress_ratio": ratio, "rounding": "fp32"}
