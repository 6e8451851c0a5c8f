"""DeepGEMM, FlashInfer and FlashMLA as baselines, where they can be imported."""

import functools
import importlib
import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor

from npu_ops.bench.attention import LATENT, SCALE
from npu_ops.bench.timing import Work

FIXED_TIES, ANY_TIES = "FlashInfer, ties fixed", "FlashInfer, any ties"


@functools.cache
def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        print(f"{name} does not import ({error}), so it is not a baseline", file=sys.stderr)
        return None


def topk(scores: Tensor, k: int) -> dict[str, Work]:
    if (flashinfer := library("flashinfer")) is None:
        return {}
    fixed = {"deterministic": True, "tie_break": flashinfer.TopKTieBreak.SMALL}
    select = partial(flashinfer.top_k, scores, k)
    return {FIXED_TIES: partial(select, **fixed), ANY_TIES: select}


def indexer(given: dict[str, Any], cache: Tensor | None, k: int) -> dict[str, Work]:
    """Paged logits on `cache`, or without one a prefill's, and then FlashInfer's fastest top-k."""
    if (deep_gemm := library("deep_gemm")) is None or (flashinfer := library("flashinfer")) is None:
        return {}
    query, weights, tokens = given["query"], given["weights"].flatten(0, 1), given["query"].shape[1]
    lengths = given["key_lens"][:, None] + torch.arange(1 - tokens, 1, device="cuda").int()
    ends, starts = lengths.flatten(), torch.zeros_like(lengths.flatten())
    if cache is None:
        keys = given["key"][0, :, 0], given["key_scale"][0, :, 0]
        score = partial(deep_gemm.fp8_mqa_logits, query[0], keys, weights, starts, ends, False)
    else:
        table, page_size = given["block_table"], cache.shape[1]
        # A model makes the schedule once for all its layers, so it is not timed.
        plan = deep_gemm.get_paged_mqa_logits_metadata(lengths, page_size, deep_gemm.get_num_sms())
        paging = lengths, table, plan, table.shape[1] * page_size
        score = partial(deep_gemm.fp8_paged_mqa_logits, query, cache, weights, *paging)

    def work() -> Any:
        scores = score()  # its rows are padded, and the top-k takes only contiguous ones
        whole = scores.as_strided((len(scores), scores.stride(0)), scores.stride())
        return flashinfer.top_k_ragged_transform(whole, starts, ends, k)

    return {"DeepGEMM + FlashInfer": work}


def attention(
    query: Tensor, cache: Tensor, slots: Tensor, scale: float = SCALE, **more: Any
) -> dict[str, Work]:
    """`slots` is [B, S, k], looked up beforehand, although our op looks them up itself."""
    if (flash_mla := library("flash_mla")) is None or query.shape[2] % 64:
        return {}
    if cache.itemsize > 1:
        return {
            "FlashMLA": partial(
                flash_mla.flash_mla_sparse_fwd,
                query[0],
                cache.flatten(0, 1),
                slots[0, :, None],
                scale,
                **more,
            )
        }
    plan, _ = flash_mla.get_mla_metadata()
    options = {"softmax_scale": scale, "is_fp8_kvcache": True, "indices": slots, **more}
    return {
        "FlashMLA": partial(
            flash_mla.flash_mla_with_kvcache, query, cache, None, None, LATENT, plan, **options
        )
    }
