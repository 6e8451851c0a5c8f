"""The benchmark's baselines do the whole job, and its instruments work. No speed is asserted."""

import contextlib
import mmap
import time

import pytest
import torch

from npu_ops import (
    KVCache,
    block_dequant,
    indexer_prolog,
    lightning_indexer_scores,
    npu_dynamic_block_quant,
    per_token_quant,
    testing,
)
from npu_ops.bench import (
    attention,
    indexer,
    kv_cache,
    metadata,
    quantisation,
    timing,
    topk,
    writers,
)
from npu_ops.bench import indexer_baselines as baselines

METHODS = [
    (dtype, baselines.Method(*product, key_chunk=64, row_chunk=4))
    for dtype in (torch.int8, torch.bfloat16, torch.float8_e4m3fn)
    for product in baselines.products_for(dtype)
]


@pytest.mark.parametrize(("dtype", "method"), METHODS, ids=repr)
def test_baselines_select_the_best_keys(dtype, method):
    inputs = testing.indexer_inputs(
        [300, 32, 75], [1, 2, 9], dtype=dtype, layout="TND", page_size=16
    )
    chosen = torch.cat(baselines.make_baseline(inputs, 20, method)())
    rtol = 0.03 if method.dtype == torch.bfloat16 else 1e-4
    testing.assert_valid_selection(chosen, lightning_indexer_scores(**inputs)[:, 0], rtol=rtol)


def test_numpys_top_k_is_sorted():
    scores = torch.randperm(500).float()
    assert topk.by_numpy(scores.numpy(), 20).tolist() == scores.topk(20).indices.tolist()


def test_a_comparison_reports_a_baseline_and_the_limit(isa):
    inputs = testing.indexer_inputs([256], layout="TND")
    result = indexer.compare("small", lambda: lightning_indexer_scores(**inputs), inputs, 0)
    speedup, share = result.figures
    assert speedup.value == result.baseline_seconds / result.seconds
    assert share.name == "share_of_limit"
    assert "chunks of 256" in result.baseline


@pytest.mark.parametrize("requests", [1, 64])
def test_the_decoder_baseline_makes_the_same_outputs(requests):
    batch = metadata.batch(requests)
    torch.testing.assert_close(metadata.baseline(*batch), metadata.ours(*batch), rtol=1e-5, atol=0)


@pytest.mark.parametrize("queries", [1, 3])
def test_the_attention_baselines_attend(queries):
    query, (key, value) = torch.randn(queries, 6, 16), torch.randn(2, 20, 2, 16)
    ours = KVCache(2, 16, dtype=torch.float32)
    ours.append(key, value)
    for baseline in kv_cache.attention_baselines(query, key, value).values():
        torch.testing.assert_close(
            baseline().view(6, queries, 16).transpose(0, 1), ours.attend(query)
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.float8_e4m3fn], ids=str)
def test_the_sparse_attention_baselines_attend(dtype):
    torch.manual_seed(0)
    pages, given = (
        attention.latent_pages(384, dtype),
        (torch.randn(4, 576).bfloat16() / 4, torch.arange(3, 384, 9)),
    )
    expected = attention.ours(pages)(*given).float()
    for baseline in attention.baselines(pages).values():
        torch.testing.assert_close(baseline(*given).float(), expected, rtol=0.03, atol=0.03)


@pytest.mark.parametrize("product", [torch.bfloat16, torch.float32], ids=str)
def test_the_prolog_formula_does_the_ops_work(product):
    given = [writers.prolog_inputs(3, torch.int8) for _ in range(2)]
    ours, formula = indexer_prolog(*given[0]), writers.prolog_formula(product, *given[1])
    for mine, theirs in zip((*ours, *given[0][7:9]), (*formula, *given[1][7:9]), strict=True):
        steps = 0 if mine.is_floating_point() else 2
        torch.testing.assert_close(theirs.float(), mine.float(), rtol=0.02, atol=steps)


def test_peak_anonymous_bytes_sees_memory_that_was_freed_again():
    def hold():
        held = torch.ones(64 << 20, dtype=torch.int8)
        time.sleep(0.2)
        return len(held)

    assert 60 << 20 < timing.peak_anonymous_bytes(hold) < 72 << 20


def test_peak_bytes_is_not_rounded_up_to_huge_pages():
    room = mmap.mmap(-1, 64 << 20, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # a kernel may have none
        room.madvise(mmap.MADV_HUGEPAGE)
    assert (
        timing.peak_bytes(lambda: room.__setitem__(slice(None, None, 2 << 20), bytes(32))) < 1 << 20
    )


def test_peak_bytes_sees_memory_that_was_freed_again():
    assert 60 << 20 < timing.peak_bytes(lambda: torch.ones(64 << 20, dtype=torch.int8)) < 72 << 20
    assert timing.peak_bytes(lambda: None) < 1 << 20


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_the_quantisation_formulas_do_the_ops_work(dtype):
    x = torch.randn(256, 384).bfloat16()
    codes, scales = npu_dynamic_block_quant(x, dst_type=dtype)
    pairs = [
        (quantisation.block_formula(x, 1, 128, dtype), (codes, scales)),
        (
            quantisation.block_formula(x, 128, 128, dtype),
            npu_dynamic_block_quant(x, dst_type=dtype, row_block_size=128),
        ),
        (quantisation.token_formula(x), per_token_quant(x)),
        (
            quantisation.dequant_formula(codes, scales),
            block_dequant(codes, scales, dtype=torch.bfloat16),
        ),
    ]
    for formula, op in pairs:
        torch.testing.assert_close(formula, op, rtol=0, atol=0)
