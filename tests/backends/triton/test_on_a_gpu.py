"""What only a real GPU can show. The ordinary tests run on it too, through their fixtures."""

import itertools
from functools import partial

import pytest
import torch

import npu_ops
from npu_ops import distributed, testing
from npu_ops.cli import main

from support import triton_fixture
from support.inputs.attention import FP8, mla_request, packed, stored

pytestmark = pytest.mark.skipif(not triton_fixture.HAS_GPU, reason="needs an NVIDIA GPU")
PAGES, PAGE_SIZE, K = 96, 64, 256


def decode_step(requests=3, pages_each=32, **options):
    """Return a whole step over packed caches, and the tensors that say where its tokens go."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        index = npu_ops.packed_views(torch.zeros(PAGES, PAGE_SIZE, 1, 132).byte(), "deepgemm_index")
        mla = npu_ops.packed_views(torch.zeros(PAGES, PAGE_SIZE, 1, 656).byte(), "flashmla")
        for views in (index, mla):
            rows = torch.randn(PAGES * PAGE_SIZE, 1, views.values.shape[3])
            npu_ops.write_quantised_cache(views.values, views.scales, torch.arange(len(rows)), rows)
        table = torch.randperm(PAGES)[: requests * pages_each].view(requests, -1).int()
        lens, ones = torch.ones(2, requests).int()
        shapes = (64, 128), (128,), (64,), (32,), (32,)
        projections = [torch.randn(requests, *shape) for shape in shapes] + list(
            torch.randn(2, 128)
        )
        query, new = (torch.randn(requests, heads, 576).bfloat16() for heads in (16, 1))
    batch = {"block_table": table, "query_lens": ones, "layout": "TND", **options}

    def step():
        slots = npu_ops.positions_to_slots(
            lens.view(-1, 1, 1) - 1, page_size=PAGE_SIZE, **batch
        ).flatten()
        codes, scale, weights = npu_ops.indexer_prolog(*projections, *index[:2], slots)
        npu_ops.write_quantised_cache(mla.values, mla.scales, slots, new[..., :512], **options)
        npu_ops.write_cache(mla.rope, slots, new[..., 512:], **options)
        scales = {"query_scale": scale, "key_scale": index.scales}
        indices = npu_ops.lightning_indexer(
            codes, index.values, weights, **scales, key_lens=lens, top_k=K, **batch
        )
        parts = {"query_rope": query[..., 512:], "key_rope": mla.rope, "key_scale": mla.scales}
        out = npu_ops.sparse_attention(
            query[..., :512], mla.values, mla.values, indices, 0.05, **parts, key_lens=lens, **batch
        )
        return indices.sort().values, out

    return step, lens


def test_a_decode_step_replays_from_a_graph_with_changed_lengths():
    (step, lens), (reference, its_lens) = decode_step(), decode_step(backend="reference")
    step(), reference()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step()
    for lengths in ([2048, 1, 300], [0, 1777, 64], [257, 256, 255]):
        for each in (lens, its_lens):
            each.copy_(torch.tensor(lengths))
        graph.replay()
        torch.testing.assert_close(results, reference(), rtol=2e-2, atol=2e-2)


def test_no_op_waits_for_the_device():
    (step, _), x = decode_step(), torch.randn(2, 40, 300, device="cuda")
    counts = torch.tensor([3, 40], device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
        npu_ops.block_dequant(*npu_ops.npu_dynamic_block_quant(x))
        npu_ops.npu_dynamic_quant(x, quant_mode="pertensor")
        npu_ops.masked_per_token_quant(x, counts)
        npu_ops.topk(x[:, 0], 5, counts, sorted=False)
        with pytest.raises(RuntimeError, match="synchronizing"):
            counts.tolist()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("sorted", [True, False])
@pytest.mark.parametrize("k", [1, 2048, 20000])
def test_long_rows_select_as_the_reference(k, sorted):
    torch.manual_seed(0)
    normal = torch.randn(1 << 20, device="cuda")
    striped = normal + 9 * (torch.arange(1 << 20, device="cuda") % 512 < 32)
    scores = torch.stack(
        [normal, normal.round(), normal.sort().values, normal.log(), striped, normal * 0]
    )
    for rows in (scores, scores[4:5]):
        expected = npu_ops.topk(rows, k, sorted=sorted, backend="reference")
        assert torch.equal(npu_ops.topk(rows, k, sorted=sorted), expected)


@pytest.mark.parametrize("rows", [6, 150], ids=["few", "many"])
@pytest.mark.parametrize("keys", [2048, 4096, 8192, 8193, 70001, 176 << 10])
def test_ragged_rows_of_every_kind_select_as_the_reference(rows, keys):
    torch.manual_seed(0)
    scores = torch.randn(rows, keys, device="cuda")
    scores[1::6].round_()
    scores[2::6] = scores[2::6].sort().values
    scores[3::6] = (scores[3::6] - 2.5).log()
    scores[4::6] = scores[4::6, : keys // 16 + 1].repeat_interleave(16, 1)[:, :keys] * 1e-40
    scores[5::6].sign_().mul_(torch.inf)
    ragged = torch.randint(keys + 1, (rows,), device="cuda")
    for k, lengths in itertools.product((1, 777, 2048), (None, ragged)):
        expected = npu_ops.topk(scores, k, lengths, sorted=False, backend="reference")
        assert torch.equal(npu_ops.topk(scores, k, lengths, sorted=False), expected)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn, torch.bfloat16], ids=str)
def test_a_ragged_batch_and_a_prefill_at_true_size(dtype):
    given = testing.indexer_inputs(
        [131072, 0, 3000, 70001], [2, 1, 600, 4], dtype=dtype, layout="TND", device="cuda"
    )
    scores = npu_ops.lightning_indexer_scores(**given, backend="reference")
    testing.assert_scores_close(npu_ops.lightning_indexer_scores(**given)[::50], scores[::50])
    testing.assert_valid_selection(npu_ops.lightning_indexer(**given)[::50], scores[::50])


@pytest.mark.parametrize("layout", ["BSND", "TND"])
@pytest.mark.parametrize(("heads", "tokens"), [(64, 1), (64, 3), (32, 5)])
def test_fast_rounding_with_no_query_scale(layout, heads, tokens):
    given = testing.indexer_inputs(
        [20000, 0, 300], tokens, heads=heads, dtype=FP8, page_size=64, layout=layout, device="cuda"
    )
    given |= {"query_scale": None, "rounding": "fast"}
    scores = npu_ops.lightning_indexer_scores(**given, backend="reference")
    testing.assert_scores_close(npu_ops.lightning_indexer_scores(**given), scores, rtol=1e-3)
    first, second = (npu_ops.lightning_indexer(**given, sorted=False) for _ in range(2))
    testing.assert_valid_selection(first, scores, sorted=False, rtol=1e-3)
    assert torch.equal(first, second)


def test_a_repeated_call_skips_tritons_launcher_and_reads_its_own_tensors(monkeypatch):
    import triton

    (first, _), (second, lens) = decode_step(), decode_step()
    reference, its_lens = decode_step(backend="reference")
    for each in (lens, its_lens):
        each.copy_(torch.tensor([2048, 1, 300]))
    first()
    monkeypatch.setattr(triton.JITFunction, "run", None)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        results = second()
    stream.synchronize()
    torch.testing.assert_close(results, reference(), rtol=2e-2, atol=2e-2)


def test_a_repeated_call_may_take_its_views_from_different_caches():
    torch.manual_seed(0)
    caches = torch.zeros(2, 4, 64, 1, 132, dtype=torch.uint8, device="cuda")
    one, other = (npu_ops.packed_views(x, "deepgemm_index") for x in caches)
    for views in (one, other):
        views.values.copy_(torch.randn(views.values.shape))
        views.scales.uniform_()
    given = testing.indexer_inputs([256], dtype=FP8, page_size=64, device="cuda")
    for views in (one, other, one):
        given |= {"key": one.values, "key_scale": views.scales}
        expected = npu_ops.lightning_indexer_scores(**given, backend="reference")
        testing.assert_scores_close(npu_ops.lightning_indexer_scores(**given), expected)


def test_pages_gigabytes_apart_are_read_and_written_in_place():
    given = testing.indexer_inputs([3 * 128], device="cuda")
    room = torch.empty((2 << 32) + (1 << 15), dtype=torch.int8, device="cuda")
    far = room.as_strided((3, 128, 1, 128), ((1 << 32) + 128, 128, 128, 1))
    npu_ops.write_cache(far, torch.arange(3 * 128, device="cuda"), given["key"].flatten(0, 1))
    indices = npu_ops.lightning_indexer(**given)
    assert torch.equal(npu_ops.lightning_indexer(**given | {"key": far}), indices)
    options = {name: given[name] for name in ("block_table", "key_lens")}
    options["key_scale"], query = given["key_scale"][..., None], given["query"].half() / 99
    outs = [
        npu_ops.sparse_attention(query, x, x, indices, 0.1, **options) for x in (far, given["key"])
    ]
    assert torch.equal(*outs)


@pytest.mark.parametrize("code", [None, torch.int8, FP8], ids=str)
@pytest.mark.parametrize(
    ("queries", "heads", "dtype"),
    [
        (2, 128, torch.bfloat16),
        (100, 72, torch.half),
        (70, 128, torch.bfloat16),
        (690, 64, torch.bfloat16),
    ],
    ids=str,
)
def test_mla_with_and_without_split_keys(code, queries, heads, dtype):
    torch.manual_seed(0)
    shape = {"heads": heads, "k": 333, "dtype": dtype, "cache_dtype": code}
    requests = [mla_request(*sizes, **shape) for sizes in ((700, queries), (0, 1), (3, 2))]
    given = {
        name: x if name == "layout" else x.cuda()
        for name, x in stored(requests, "TND", 64, 1).items()
    }
    given = packed(given, "flashmla") if code else given | {"value": given["key"]}
    given |= {"scale": 0.05, "sinks": torch.randn(heads, device="cuda"), "return_lse": True}
    expected = npu_ops.sparse_attention(**given, backend="reference")
    torch.testing.assert_close(npu_ops.sparse_attention(**given), expected, rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize("step", [-3, 1, 3, 12, 40])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half], ids=str)
def test_mla_whose_logits_change_steadily_from_tile_to_tile(dtype, step):
    """The sums are rescaled on every tile, on some, or on none."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        query, key = torch.randn(1, 132, 64, 576), torch.randn(1, 1024, 1, 576)
        query[..., -1], key[0, :, 0, -1] = 25, torch.arange(1024) // 64 * step
        indices = torch.arange(1024).expand(1, 132, 1, -1)
    query, key = query.to(dtype), key.to(dtype)
    attend = partial(npu_ops.sparse_attention, scale=0.04, causal=False, return_lse=True)
    for tokens in (132, 30):  # whole, and split
        given = query[:, :tokens], key, key[..., :512], indices[:, :tokens]
        expected = attend(*given, backend="reference")
        torch.testing.assert_close(attend(*given), expected, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_millions_of_quotients_round_as_true_divisions(dtype):
    torch.manual_seed(0)
    sizes = 2.0 ** torch.randint(-140, 126, (8192, 1), device="cuda").double()
    x = (torch.randn(8192, 1024, device="cuda") * sizes).to(dtype)
    for op in (
        npu_ops.per_token_quant,
        npu_ops.npu_dynamic_block_quant,
        partial(npu_ops.npu_dynamic_block_quant, dst_type=FP8, min_scale=1.0),
    ):
        (codes, scales), expected = op(x), op(x, backend="reference")
        assert torch.equal(scales, expected[1])
        assert torch.equal(codes.view(torch.int8), expected[0].view(torch.int8))


def test_the_sharded_ops_run_on_nccl_with_no_wait(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    given = testing.indexer_inputs([5000, 70], dtype=torch.bfloat16, device="cuda")
    paged = {name: given[name] for name in ("block_table", "key_lens")}

    def step(ops):
        indices = ops.lightning_indexer(**given)
        return indices, ops.sparse_attention(
            given["query"], given["key"], given["key"], indices, 0.1, **paged
        )

    torch.distributed.init_process_group(
        "nccl", (tmp_path / "store").as_uri(), rank=0, world_size=1
    )
    try:
        step(distributed)
        torch.cuda.set_sync_debug_mode("error")
        results = step(distributed)
    finally:
        torch.cuda.set_sync_debug_mode("default")
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(results, step(npu_ops))


def test_check_passes(capsys):
    assert main(["check", "--backend", "triton"]) == 0, capsys.readouterr().out
    assert "not run" not in capsys.readouterr().out
