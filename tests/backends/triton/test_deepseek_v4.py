"""DeepSeek-V4's Triton kernels: at true size on a GPU, and with no GPU small and interpreted."""

from functools import partial

import pytest
import torch

import npu_ops
from npu_ops import PackedViews, dispatch, testing
from npu_ops.backends.triton.runtime import Gpu
from npu_ops.ops.kv_cache.write_packed import empty_packed_cache

from support import triton_fixture
from support.inputs.device_v4 import (
    DEVICE,
    REFERENCE,
    attention_inputs,
    filled,
    on_device,
    random_cache,
    shuffled,
)
from support.triton_fixture import HAS_GPU

pytestmark = [
    pytest.mark.skipif(not triton_fixture.NAMES, reason="needs the extra `triton`"),
    pytest.mark.parametrize("backend", ["triton"], indirect=True),
]
needs_a_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs an NVIDIA GPU")
FP8, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
assert_close = partial(torch.testing.assert_close, rtol=2e-2, atol=2e-2)


@pytest.fixture(autouse=True)
def as_on_a_device(backend, monkeypatch):
    """Nothing reads the values first."""
    monkeypatch.setattr(dispatch, "checks_values_on", lambda device_type: False)
    torch.manual_seed(0)


def size(true, small):
    return true if HAS_GPU else small


def assert_attends_as_reference(given):
    expected = npu_ops.compressed_attention(**given, **REFERENCE)
    assert_close(npu_ops.compressed_attention(**given), expected)


@pytest.mark.parametrize(
    ("format", "heads", "ratio", "k", "tokens"),
    [
        ("flashmla_v4", 64, 4, size(512, 70), 1),
        (None, 72, 4, size(1024, 9), size(300, 1)),
        *size([("flashmla_v4", 128, 4, 1024, 300), ("ascend_v4", 16, 128, None, 2)], []),
    ],
)
def test_attention_to_two_caches(format, heads, ratio, k, tokens):
    key_lens = size([8191, 0, 301], [301])
    assert_attends_as_reference(attention_inputs(format, key_lens, tokens, heads, ratio, k))


@needs_a_gpu
@pytest.mark.parametrize("format", ["flashmla_v4", None])
@pytest.mark.parametrize(
    ("shared_kib", "heads", "dtype"),
    [(227, 64, torch.bfloat16), (227, 16, torch.float32)]
    + [(shared_kib, 24, torch.bfloat16) for shared_kib in (140, 99)],
    ids=str,
)
def test_the_portable_attention_with_the_tiles_of_other_gpus(
    monkeypatch, format, shared_kib, heads, dtype
):
    from npu_ops.backends.triton.attention import compressed, on_hopper

    monkeypatch.setattr(on_hopper, "has_gluon", lambda gpu: False)
    monkeypatch.setattr(compressed, "gpu_of", lambda device: Gpu(132, shared_kib << 10, False))
    given = attention_inputs(format, [1000 + shared_kib, 45], 3, heads, 4, 100)
    assert_attends_as_reference(given | {"query": given["query"].to(dtype)})


def test_attention_in_waves_of_queries(monkeypatch):
    from npu_ops.backends.triton.attention import listing

    monkeypatch.setattr(listing, "_WAVE_BYTES", 2 * 8 * 128)
    given = attention_inputs(None, [40], 3, 1, 4, None) | {"window_size": 7}
    assert_attends_as_reference(given)


def test_rope_that_starts_within_a_chunk_and_scales_on_and_off_whole_words():
    def cache(offset):
        scales = torch.zeros(1, 9, 1, 8, dtype=torch.uint8)[..., offset : offset + 5].view(E8M0)
        values, rope = torch.zeros(1, 9, 1, 100, dtype=FP8), torch.zeros(1, 9, 1, 70).half()
        return filled(PackedViews(values, scales, rope), 170)

    for offset in (0, 1):
        given = {"query": torch.randn(1, 1, 2, 170).half(), "scale": 0.1}
        given |= {"window": cache(0), "compressed": cache(offset)}
        assert_attends_as_reference(on_device(given))


def test_bad_pages_positions_and_lengths_are_not_attended():
    given = attention_inputs(None, [63], 1, 2, 4, 6)
    given["indices"] = torch.tensor([[[[1, 16, 5, -7, 2**32 + 2, 9]]]], device=DEVICE)
    clean = given | {"indices": [[[[1, 9]]]], "key_lens": [64]}
    expected = npu_ops.compressed_attention(**clean, **REFERENCE)
    given["block_table"][0, 1], given["key_lens"][0] = 4, 2**40
    assert_close(npu_ops.compressed_attention(**given), expected)
    given["window_table"][0], given["block_table"][0] = -1, 2**30
    out, lse = npu_ops.compressed_attention(**given)
    assert not out.any()
    assert (lse == -torch.inf).all()


def compressor_inputs(cache, width, ratio, series, query_lens, key_lens):
    requests, channels, pages = len(key_lens), series * width, max(key_lens) // 8 + 1
    values, logits = torch.randn(2, sum(query_lens), channels).bfloat16()
    given = {"cache": cache, "state": torch.randn(1 + requests * pages, 8, 2 * channels)}
    given |= {"values": values, "logits": logits, "position_bias": torch.randn(ratio, channels)}
    given |= {"norm_weight": torch.randn(width), "inv_freq": torch.rand(min(32, width // 2))}
    given |= {"query_lens": torch.tensor(query_lens), "key_lens": torch.tensor(key_lens)}
    entry_pages = len(cache if torch.is_tensor(cache) else cache.values) // requests
    return given | {
        "block_table": shuffled(requests, entry_pages),
        "state_table": shuffled(requests, pages, first=1),
    }


def compressed(given, **options):
    given = on_device(given)
    npu_ops.compress(**given, **options)
    return given["cache"], given["state"]


@pytest.mark.parametrize(
    ("width", "ratio", "series"), size([(512, 4, 2), (512, 128, 1), (128, 4, 2)], [(8, 70, 2)])
)
def test_a_prefill_beside_decodes(width, ratio, series):
    lengths = size(([1, 4096, 0, 1], [128, 9001, 5, 7]), ([1, 80], [70, 141]))
    cache = torch.zeros(len(lengths[0]) * size(40, 1), 64, 1, width)
    given = compressor_inputs(cache, width, ratio, series, *lengths) | {"hadamard": width <= 128}
    torch.testing.assert_close(compressed(given), compressed(given, **REFERENCE), rtol=0, atol=1e-4)


def test_a_state_page_may_be_read_and_then_reused_in_one_call():
    given = compressor_inputs(torch.zeros(1, 4, 1, 8), 8, 4, 2, [9], [16])
    given["state_table"] = torch.tensor([[1, 2]])
    expected, _ = compressed(given, **REFERENCE)
    actual, _ = compressed(given | {"state_table": torch.tensor([[1, 1]])})
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("key_lens", [[2**40, -5], [3, 16]])
def test_the_compressor_stays_inside_its_tensors(key_lens):
    given = compressor_inputs(torch.zeros(2, 2, 1, 8), 8, 4, 2, [5, 5], [15, 15])
    rooms = torch.zeros(4, 2, 1, 8, device=DEVICE), torch.zeros(5, 8, 32, device=DEVICE)
    given = on_device(given) | {"cache": rooms[0][1:-1], "state": rooms[1][1:-1]}
    given |= {"block_table": [[-1], [2]], "state_table": [[3, 1], [-1, 0]]}
    npu_ops.compress(**given | {"key_lens": key_lens, "query_lens": [5, 2**33]})
    assert not rooms[0].any()
    kept = [2] if key_lens[0] > 8 else []  # the only good page
    assert rooms[1].flatten(1).any(1).nonzero().flatten().tolist() == kept


@pytest.mark.parametrize("format", ["flashmla_v4", "mxfp4_index"])
def test_rows_of_every_size_are_written_as_the_same_bytes(format):
    tokens, width = size(8192, 12), 128 if format == "mxfp4_index" else 512
    powers = torch.linspace(-140, 125, tokens).round().double()[:, None, None]
    rows = (torch.randn(tokens, 1, width).mul(8).round() / 8 * 2**powers).float()  # with ties
    rows[1, 0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    slots, memories = torch.randperm(tokens), []
    slots[2], slots[3] = -2, tokens
    for options in ({}, REFERENCE):
        given = on_device({"cache": empty_packed_cache(format, tokens // 4, 4), "rows": rows})
        npu_ops.write_packed_cache(**given, slots=slots.to(DEVICE), **options)
        memories.append([x.view(torch.uint8) for x in given["cache"] if x is not None])
    torch.testing.assert_close(*memories)


@pytest.mark.parametrize("dtype", [torch.uint8, *size([torch.int8, FP8], [])], ids=str)
def test_the_indexer_with_a_ratio(dtype):
    """The short request takes all its keys, and so is not scored unless the result is sorted."""
    lengths, k = size(([32768, 0, 400], [2, 1, 1500]), ([20, 2], [1, 7])), size(512, 8)
    shape = {"heads": size(64, 2), "page_size": 64, "layout": "TND", "device": DEVICE}
    given = testing.indexer_inputs(*lengths, dtype=dtype, **shape)
    given |= {"key_lens": given["key_lens"] * 4 + 1, "compress_ratio": 4}
    scores = npu_ops.lightning_indexer_scores(**given, **REFERENCE)
    testing.assert_scores_close(npu_ops.lightning_indexer_scores(**given), scores)
    indices = npu_ops.lightning_indexer(**given, top_k=k, sorted=False)
    testing.assert_valid_selection(indices, scores, sorted=False)


def test_the_least_and_the_greatest_mxfp4_scales_are_exact():
    given = testing.indexer_inputs([2], heads=1, dtype=torch.uint8, page_size=None, device=DEVICE)
    given["query"].copy_(given["key"][:, :1])
    given["query_scale"].view(torch.uint8).fill_(250)
    given["key_scale"].view(torch.uint8).fill_(0)
    expected = npu_ops.lightning_indexer_scores(**given, **REFERENCE)
    assert expected[0, 0, 0, 0] != 0
    torch.testing.assert_close(npu_ops.lightning_indexer_scores(**given), expected)


def decode_step(**options):
    """Return a layer's whole step over packed caches, and the lengths that it reads."""
    torch.manual_seed(0)
    requests, heads, longest = size((3, 64, 2048), (1, 2, 64))
    pages, lengths = requests * longest // 256 + requests, ([1] * requests, [longest] * requests)
    entries, keys = (
        on_device(compressor_inputs(random_cache(format, pages, 64), width, 4, 2, *lengths))
        for format, width in (("flashmla_v4", 512), ("mxfp4_index", 128))
    )
    given = {"window": random_cache("flashmla_v4", requests * longest // 64, 64)}
    given |= {"table": shuffled(requests, longest // 64), "weights": torch.randn(requests, heads)}
    shapes = {"row": (1, 512), "query": (heads, 512), "index_query": (heads, 128)}
    given = on_device(given | {x: torch.randn(requests, *y).bfloat16() for x, y in shapes.items()})
    lens = keys["key_lens"] = entries["key_lens"]
    batch = {"query_lens": entries["query_lens"], "layout": "TND", **options}

    def step():
        slots = npu_ops.positions_to_slots(lens.view(-1, 1, 1) - 1, given["table"], 64, **batch)
        npu_ops.write_packed_cache(given["window"], slots.flatten(), given["row"], **options)
        npu_ops.compress(**entries, **options)
        npu_ops.compress(**keys, hadamard=True, **options)
        query, scale = npu_ops.mxfp4_quant(given["index_query"], **options)
        shared = {"key_lens": lens, "compress_ratio": 4, **batch}
        indices = npu_ops.lightning_indexer(
            query,
            keys["cache"].values,
            given["weights"],
            query_scale=scale,
            key_scale=keys["cache"].scales,
            block_table=keys["block_table"],
            top_k=size(64, 4),
            sorted=False,
            **shared,
        )
        return indices, npu_ops.compressed_attention(
            given["query"],
            given["window"],
            0.04,
            compressed=entries["cache"],
            indices=indices,
            window_table=given["table"],
            block_table=entries["block_table"],
            **shared,
        )

    return step, lens


def test_a_decode_step():
    (step, _), (reference, _) = decode_step(), decode_step(**REFERENCE)
    assert_close(step(), reference())


@needs_a_gpu
def test_a_decode_step_replays_from_a_graph_with_changed_lengths(monkeypatch):
    import triton

    monkeypatch.undo()  # as a user runs it, so that a second call repeats the first's launches
    (step, lens), (reference, its_lens) = decode_step(), decode_step(**REFERENCE)
    step(), reference()
    monkeypatch.setattr(triton.JITFunction, "run", None)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # it fails if anything waits
        results = step()
    for lengths in ([2048, 1, 300], [0, 1776, 64], [257, 256, 255]):
        for each in (lens, its_lens):
            each.copy_(torch.tensor(lengths))
        graph.replay()
        assert_close(results, reference())
