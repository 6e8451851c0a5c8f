"""DeepSeek-V4's ops on the vendor's operators, against the reference on the CPU."""

import contextlib
import copy

import pytest
import torch

import npu_ops
from npu_ops import BackendUnavailable, compat
from npu_ops._core.samples import SAMPLES, Sampler, copy_to
from npu_ops.backends.torch_npu import vendor
from npu_ops.compat.device.registration import register
from npu_ops.integrations.transformers import patch
from npu_ops.testing import assert_valid_selection

from support.v4_models import CSA, HCA, stock_v4

FP8, PAGE = torch.float8_e4m3fn, 32
STACKS = [("A2", "_C_ascend"), ("A3", "custom"), ("A5", "_C_ascend"), ("A5", "custom")]
QUERY_LENS, KEY_LENS = torch.tensor([5, 0, 9]), torch.tensor([2309, 40, 9])


def load_only(namespace, monkeypatch):
    """Other tests define both namespaces, and an operator cannot be taken away."""
    if namespace:
        register(namespace)
    defines = vendor.defines
    monkeypatch.setattr(
        vendor, "defines", lambda x: x.rpartition("::")[0] in ("", namespace) and defines(x)
    )


@pytest.fixture(params=STACKS, ids="-".join)
def stack(request, monkeypatch):
    torch.manual_seed(0)
    load_only(request.param[1], monkeypatch)
    with compat.install(request.param[0], device=True):
        yield request.param[0]


def on_card(value):
    if callable(value):  # views, which must be made of the card's copy
        return value("npu")
    return value.npu() if torch.is_tensor(value) else value


def on_host(value):
    return value("cpu") if callable(value) else value


def run(op, given, operator):
    """Return the results on the card and on the CPU, and the card's arguments."""
    op(**{name: on_card(x) for name, x in given.items()}, backend="torch_npu")  # for its constants
    moved = {name: on_card(x) for name, x in given.items()}
    with compat.trace() as trace:
        got = op(**moved)
    assert not trace.synchronisations
    assert not trace.ai_cpu_ops
    assert not trace.strided_copies
    assert sum(n for x, n in trace.launches.items() if x.op.endswith(operator)) == 1
    own = {name: on_host(x) for name, x in given.items()}
    return got, op(**own, backend="reference"), moved, own


def table(pages_each):
    return (torch.randperm(3 * pages_each) + 1).view(3, pages_each)


def spaced(*shape):
    """Pages with gaps between them, as vLLM has them."""
    pool = torch.randn(shape[0], 2, *shape[1:])
    return lambda dtype: lambda device: pool.to(dtype).to(device, copy=True)[:, 0]


def rows(chip, pages):
    if chip != "A5":
        return spaced(pages, PAGE, 1, 512)(torch.bfloat16)
    return packed("ascend_v4", 640, 512, pages)


def packed(format, row_bytes, width, pages):
    cache = torch.zeros(pages, PAGE, 1, row_bytes, dtype=torch.uint8)
    views, values = npu_ops.packed_views(cache, format), torch.randn(pages * PAGE, 1, width)
    npu_ops.write_packed_cache(views, torch.arange(len(values)), values, backend="reference")
    return lambda device: npu_ops.packed_views(cache.to(device, copy=True), format)


def tokens(layout):
    """The tensors' leading sizes, and the lengths. There is padding unless the batch is full."""
    if layout == "full":
        return (3, 9), {"key_lens": KEY_LENS}
    return (16,) if layout == "TND" else (3, 9), {"query_lens": QUERY_LENS, "key_lens": KEY_LENS}


def indexing(chip, layout, heads=32):
    leading, given = tokens(layout)
    codes, scales = (FP8, torch.float32) if chip == "A5" else (torch.int8, torch.float16)
    given["query"] = (torch.randn(*leading, heads, 128) * 25).to(codes)
    given["key"] = (torch.randn(58, PAGE, 1, 128) * 25).to(codes)
    given["weights"] = torch.randn(*leading, heads)
    given["query_scale"] = torch.rand(*leading, heads) / 30
    given["key_scale"] = (torch.rand(58, PAGE, 1) / 30).to(scales)
    layout = "TND" if layout == "TND" else "BSND"
    return given | {"block_table": table(19), "layout": layout, "compress_ratio": 4}


@pytest.mark.parametrize("layout", ["TND", "BSND", "full"])
def test_the_indexer(stack, layout):
    given = indexing(stack, layout)
    got, *_ = run(npu_ops.lightning_indexer, given | {"top_k": 512}, "quant_lightning_indexer")
    scores = npu_ops.lightning_indexer_scores(**given, backend="reference")
    assert_valid_selection(got.cpu(), scores, sorted=False, rtol=1e-2)


@pytest.mark.parametrize("paged", [True, False])
def test_the_indexer_scores_every_key_where_no_operator_can_select(chip, paged, monkeypatch):
    load_only(None, monkeypatch)
    given = indexing(chip, "TND")
    if not paged:
        given |= {name: given[name].flatten(0, 1)[:600] for name in ("key", "key_scale")}
        given["block_table"] = None
    moved = {name: on_card(x) for name, x in given.items()}
    advice = pytest.warns(UserWarning, match="every score .* not loaded; it comes with vllm_ascend")
    with advice if paged else contextlib.nullcontext(), compat.trace() as trace:
        got = npu_ops.lightning_indexer(**moved, top_k=64)
    assert not trace.synchronisations
    assert_valid_selection(
        got.cpu(), npu_ops.lightning_indexer_scores(**given, backend="reference")
    )


def attending(chip, layout, ratio):
    leading, given = tokens(layout)
    window_table = torch.full((3, 73), -1)
    window_table[0, 67:], window_table[1:, :2] = torch.arange(4, 10), torch.arange(4).view(2, 2)
    given |= {"query": torch.randn(*leading, 6, 512).bfloat16(), "scale": 0.06}
    given |= {"window": rows(chip, 10), "window_table": window_table}
    given["layout"] = "TND" if layout == "TND" else "BSND"
    if ratio:
        given |= {"compressed": rows(chip, 58), "block_table": table(19), "compress_ratio": ratio}
        given["sinks"] = torch.randn(6) + 4
    if ratio == 4:
        chosen = npu_ops.lightning_indexer(
            **indexing(chip, layout, heads=1), top_k=512, backend="reference"
        )
        given["indices"] = chosen[..., torch.randperm(512)].long()  # its -1s no longer come last
    return given


@pytest.mark.parametrize(
    ("layout", "ratio"), [("TND", 4), ("BSND", 4), ("full", 128), ("TND", 128), ("BSND", None)]
)
def test_attention(stack, layout, ratio):
    given = attending(stack, layout, ratio)
    got, expected, *_ = run(npu_ops.compressed_attention, given, "sparse_attn_sharedkv")
    torch.testing.assert_close(got.cpu(), expected, rtol=0.01, atol=0.01)


def test_a_row_with_fewer_indices_than_the_kernel_reads_is_nan(stack):
    given = attending(stack, "TND", 4)
    given["indices"][2, 0, 7] = -1
    got, expected, *_ = run(npu_ops.compressed_attention, given, "sparse_attn_sharedkv")
    expected[2] = torch.nan
    torch.testing.assert_close(got.cpu(), expected, rtol=0.01, atol=0.01, equal_nan=True)


def compressing(chip, layout, width, ratio):
    leading, given = tokens(layout)
    channels = width * (2 if ratio == 4 else 1)
    state_table = torch.full((3, 73), -1)
    state_table[0, 68:], state_table[1:, :2] = torch.arange(5, 10), torch.arange(1, 5).view(2, 2)
    given["key_lens"] = KEY_LENS - torch.tensor([2, 0, 0])  # it then passes a multiple of 128
    given["values"], given["logits"] = torch.randn(2, *leading, channels).bfloat16()
    given |= {"position_bias": torch.randn(ratio, channels), "norm_weight": torch.randn(width)}
    state = torch.randn(10, PAGE, 2 * channels)
    given |= {"state": lambda device: state.to(device, copy=True), "state_table": state_table}
    given |= {"inv_freq": torch.rand(32) / 8, "block_table": table(19), "hadamard": width == 128}
    given["cache"] = rows(chip, 58) if width == 512 else packed("deepgemm_index", 132, 128, 58)
    return given


def decoded(cache):
    if torch.is_tensor(cache):
        return cache.cpu().float()
    values, scales, rope = (None if x is None else x.cpu().float() for x in cache)
    scales = scales.reshape(*values.shape[:3], -1, 1)
    values = (values.unflatten(3, (scales.shape[3], -1)) * scales).flatten(3)
    return values if rope is None else torch.cat([values, rope], 3)


@pytest.mark.parametrize(
    ("layout", "width", "ratio"),
    [("TND", 512, 4), ("BSND", 128, 4), ("full", 512, 4), ("TND", 512, 128), ("BSND", 512, 128)],
)
def test_the_compressor(stack, layout, width, ratio):
    given = compressing(stack, layout, width, ratio)
    *_, got, expected = run(npu_ops.compress, given, "::compressor")
    assert got["state"].cpu().equal(expected["state"])
    before, got, expected = (
        decoded(x) for x in (given["cache"]("cpu"), got["cache"], expected["cache"])
    )
    written = (expected != before).any(-1)
    assert written.any()
    assert got[~written].equal(before[~written])
    error = (got - expected)[written].norm(dim=-1) / expected[written].norm(dim=-1)
    assert error.max() < (0.006 if torch.is_tensor(given["cache"]("cpu")) else 0.03)


def test_a_step_is_captured_in_a_graph(stack):
    given = {name: on_card(x) for name, x in attending(stack, "BSND", 128).items()}
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        out = npu_ops.compressed_attention(**given)
    given["query_lens"].copy_(torch.tensor([2, 1, 3]))
    graph.replay()
    assert out.cpu().equal(npu_ops.compressed_attention(**given).cpu())


@pytest.mark.parametrize(
    ("op", "changes", "reason"),
    [
        ("attention", {}, "npu_sparse_attn_sharedkv is not loaded; it comes with vllm_ascend.* or"),
        ("attention", {"window_size": 64}, "ori_win_left: expected 127, got 63"),
        ("attention", {"return_lse": True}, "it does not implement return_lse"),
        ("attention", {"causal": False}, "it does not implement causal"),
        ("attention", {"compress_ratio": 64}, "cmp_ratio: expected 4 or 128, got 64"),
        ("attention", {"indices": torch.zeros(16, 1, 8).int()}, "expected 512 or 1024, got 8"),
        ("compress", {}, "compressor is not loaded"),
        ("compress", {"values": torch.zeros(16, 512)}, "x: expected float16 or bfloat16"),
        ("compress", {"inv_freq": torch.zeros(8)}, "rope_head_dim: expected 64, got 16"),
    ],
)
def test_another_call_gets_a_reason(op, changes, reason, monkeypatch):
    load_only(None, monkeypatch)
    function, given = npu_ops.compress, compressing("A3", "TND", 512, 128)
    if op == "attention":
        function, given = npu_ops.compressed_attention, attending("A3", "TND", 128)
    with compat.install("A3", device=True), pytest.raises(BackendUnavailable, match=reason):
        function(**{name: on_card(x) for name, x in (given | changes).items()}, backend="torch_npu")


def test_a_binding_whose_kernel_is_not_installed_is_passed_over(monkeypatch):
    def lacking(**_):
        raise RuntimeError("aclnnSparseAttnSharedkvMetadataGetWorkspaceSize not in libopapi.so")

    load_only("custom", monkeypatch)
    monkeypatch.setattr(vendor, "_lacking", {})
    monkeypatch.setattr(torch.ops.custom, "npu_sparse_attn_sharedkv_metadata", lacking)
    given = {name: on_card(x) for name, x in attending("A3", "TND", 128).items()}
    with compat.install("A3", device=True), pytest.warns(UserWarning, match="CANN cannot run"):
        got = npu_ops.compressed_attention(**given)
    assert got.cpu().equal(npu_ops.compressed_attention(**given, backend="reference").cpu())


@pytest.mark.parametrize("op", ["compress", "compressed_attention", "write_packed_cache"])
def test_the_reference_never_waits(chip, op):
    for sample in SAMPLES[op].draw(Sampler(seed=1)):
        given = copy_to(sample, "npu")
        SAMPLES[op].function(**given, backend="reference")  # for its constants
        with compat.trace() as trace:
            SAMPLES[op].function(**given, backend="reference")
        assert not trace.synchronisations


def test_mxfp4_keys_get_a_reason(chip):
    query, query_scale = npu_ops.mxfp4_quant(torch.randn(1, 1, 64, 128).npu())
    key, key_scale = npu_ops.mxfp4_quant(torch.randn(1, PAGE, 1, 128).npu())
    given = {"query_scale": query_scale, "key_scale": key_scale, "backend": "torch_npu"}
    for op in (npu_ops.lightning_indexer, npu_ops.lightning_indexer_scores):
        with pytest.raises(BackendUnavailable, match="it takes no MXFP4 keys"):
            op(query, key, torch.ones(1, 1, 64).npu(), **given)


@pytest.mark.full
@pytest.mark.parametrize("padding", [0, 7])
def test_a_patched_model_runs_on_the_three_operators(padding, monkeypatch):
    load_only("_C_ascend", monkeypatch)
    sizes = {"head_dim": 512, "partial_rotary_factor": 1 / 8, "sliding_window": 128}
    sizes |= {"index_head_dim": 128, "index_topk": 512, "compress_rates": {CSA: 4, HCA: 128}}
    stock = stock_v4(dtype=torch.bfloat16, **sizes, initializer_range=0.05)
    model = patch(copy.deepcopy(stock).npu(), index_dtype=torch.int8)
    ids = torch.randint(1, 60, (2, 142), generator=torch.Generator().manual_seed(0))
    ids[1, :padding] = 0
    real, cache, parts = ids > 0, None, []
    with compat.install("A2", device=True), torch.inference_mode(), compat.trace() as trace:
        for start, end in ((0, 140), (140, 141), (141, 142)):
            mask = real[:, :end].long().npu()
            out = model(ids[:, start:end].npu(), attention_mask=mask, cache=cache)
            cache = out.cache
            parts.append(out.logits.cpu().float())
    counts = {"::compressor": 9, "quant_lightning_indexer": 3, "sparse_attn_sharedkv": 9}
    for name, count in counts.items():
        assert sum(n for x, n in trace.launches.items() if x.op.endswith(name)) == count
    expected = stock.float()(ids, attention_mask=real.long()).logits[real]
    assert (torch.cat(parts, 1)[real] - expected).norm() < 0.02 * expected.norm()
