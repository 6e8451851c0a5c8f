"""The operators that DeepSeek-V4 adds, against float64 oracles that go token by token."""

import itertools
import math

import pytest
import torch
from operator_calls import call, close, close_dynamic, for_each, norm, runs, sample

from npu_ops import ParametersInvalid

BF16, F32, E4M3 = torch.bfloat16, torch.float32, torch.float8_e4m3fn
ATTENTION, COMPRESSOR = "_C_ascend::npu_sparse_attn_sharedkv", "_C_ascend::compressor"
INDEXER = "_C_ascend::npu_vllm_quant_lightning_indexer"
ROUTER, SCATTER = "_C_ascend::moe_gating_top_k_hash", "_C_ascend::npu_scatter_nd_update_v2"


def both(name):
    return f"_C_ascend::{name}", f"custom::{name}"


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def with_rope(x, cos, sin):
    """The last 64 channels, as 32 complex numbers."""
    pairs = torch.view_as_complex(x[..., -64:].double().unflatten(-1, (32, 2)).contiguous())
    pairs = pairs * torch.complex(cos[..., ::2].double(), sin[..., ::2].double())
    return torch.cat([x[..., :-64].double(), torch.view_as_real(pairs).flatten(-2)], -1)


def row_at(cache, table, position):
    return cache[table[position // cache.shape[1]], position % cache.shape[1]]


@for_each("_C_ascend::npu_hc_pre_v2", *both("npu_hc_pre"))
def test_the_streams_are_mixed(name):
    for _, a, _, (y, post, comb) in runs(name):
        for token, streams in enumerate(a.x.double()):
            mix = a.hc_fn.double() @ norm(streams.flatten(), torch.ones(4 * 4096), a.norm_eps)
            mix = mix * a.hc_scale[[0] * 4 + [1] * 4 + [2] * 16] + a.hc_base
            close(y[token], (mix[:4].sigmoid() + a.hc_eps) @ streams, BF16)
            close(post[token], 2 * mix[4:8].sigmoid(), F32, 1e-5)
            matrix = mix[8:].view(4, 4).softmax(1) + a.hc_eps
            for step in range(20):
                if step:
                    matrix = matrix / (matrix.sum(1)[:, None] + a.hc_eps)
                matrix = matrix / (matrix.sum(0) + a.hc_eps)
            close(comb[token], matrix, F32, 1e-5)


@for_each(*both("npu_hc_post"))
def test_an_output_returns_to_the_streams(name):
    for _, a, _, y in runs(name):
        mixed = torch.einsum("bsij,bsid->bsjd", a.comb.double(), a.residual.double())
        close(y, mixed + torch.einsum("bsj,bsd->bsjd", a.post.double(), a.x.double()), BF16)


@for_each(ROUTER, "custom::npu_moe_gating_top_k")
def test_experts_are_chosen_by_id_or_by_score(name):
    for label, a, _, (weights, ids, _) in runs(name):
        scores = a.x.double().exp().log1p().sqrt()
        for token, row in enumerate((scores + a.get("bias", 0)).tolist()):
            chosen = sorted(range(256), key=lambda e, row=row: -row[e])[:6]
            chosen = a.tid2eid[a.input_ids[token]].tolist() if label == "by id" else chosen
            assert ids[token].tolist() == chosen
            own = scores[token, chosen]
            close(weights[token], own / own.sum() * 1.5, F32, 1e-5)


@for_each(*both("npu_rms_norm_dynamic_quant"))
def test_norm_and_quantise(name):
    for _, a, _, (codes, scales) in runs(name):
        expected = (norm(a.x, a.gamma, 0.5) + a.get("beta", 0)) * a.get("smooth_scale", 1)
        close_dynamic(codes, scales, expected)


@for_each(*both("inplace_partial_rotary_mul"))
def test_partial_rope(name):
    for _, a, after, _ in runs(name):
        close(after.x, with_rope(a.x, a.r1, a.r2), BF16)
        assert after.x[..., :448].equal(a.x[..., :448])


@for_each(SCATTER, "custom::scatter_nd_update_asc")
def test_scatter(name):
    for _, a, after, _ in runs(name):
        a.var.view(48, 512)[[40, 15, 16]] = a.update[[0, 2, 3]]
        assert after.var.equal(a.var)


def compressed(a, request, tokens):
    """Yield a request's new entries before rope, and update `a.state_cache`."""
    ratio, width, table = a.cmp_ratio, len(a.norm_weight), a.state_block_table[request]
    for position, x in enumerate(tokens.double(), int(a.start_pos[request])):
        logits = a.wgate.double() @ x + a.ape[position % ratio]
        row_at(a.state_cache, table, position)[:] = torch.cat([a.wkv.double() @ x, logits])
        if (position + 1) % ratio == 0:
            members = []
            for at in range(max(0, position + 1 - a.coff * ratio), position + 1):
                half = a.coff - 1 if at > position - ratio else 0
                members.append(row_at(a.state_cache, table, at).view(2, a.coff, width)[:, half])
            values, logits = torch.stack(members).double().unbind(1)
            yield norm((values * logits.softmax(0)).sum(0), a.norm_weight, a.norm_eps)


@for_each(*both("compressor"))
def test_compressor(name):
    for _, a, after, got in runs(name):
        requests = (a.x[0, :7], a.x[1]) if a.x.ndim == 3 else a.x.split([7, 9])
        entries = [[*compressed(a, *each)] for each in enumerate(requests)]
        assert [len(each) for each in entries] == ([2, 2] if a.cmp_ratio == 4 else [1, 0])
        rows = [0, 1, 3, 4] if a.x.ndim == 3 else list(range(sum(map(len, entries))))
        got, cos, sin = (each.flatten(0, -2) for each in (got, a.rope_cos, a.rope_sin))
        expected = with_rope(torch.stack([*itertools.chain(*entries)]), cos[rows], sin[rows])
        close(got[rows], expected, BF16)
        assert got.isnan().all(1).sum() == len(got) - len(rows) > 0
        torch.testing.assert_close(after.state_cache, a.state_cache, rtol=0, atol=1e-4)


def test_the_compressor_stores_nothing_where_its_table_holds_0():
    given = sample(COMPRESSOR)
    state = given["state_cache"].clone()
    unkept = call(COMPRESSOR, given, state_block_table=torch.zeros(2, 3).int())
    assert given["state_cache"].equal(state)
    assert unkept[2:4].equal(call(COMPRESSOR, given)[2:4])  # this request starts at token 0


@for_each("_C_ascend::compressor_metadata", "_C_ascend::compressor_metadata_out")
def test_entries_get_their_angles_and_slots(name):
    for label, a, after, (cos, sin, slots) in runs(name):
        entries = (0, 31), (0, 32), (1, 0), (1, 1)
        places = [[int(a.kv_block_table[b, j // 16]), j % 16] for b, j in entries] + [[-1, 15]] * 2
        assert slots.tolist() == ([16 * p + i for p, i in places] if label == "flat" else places)
        for got, table, rest in ((cos, a.rope_cos, 1.0), (sin, a.rope_sin, 0.0)):
            expected = torch.cat([table[[124, 128, 0, 4]], torch.full((2, 64), rest)])
            assert got.equal(expected.view(6, 1, 1, 64))
        assert after.slot_mapping is (slots if name.endswith("out") else None)


def test_an_entry_beyond_a_table_is_padding():
    name = "_C_ascend::compressor_metadata"
    given = sample(name, "flat")
    short_rope = {each: given[each][:128] for each in ("rope_cos", "rope_sin")}
    for changes in (short_rope, {"kv_block_table": given["kv_block_table"][:, :2]}):
        assert (call(name, given, **changes)[2] >= 0).tolist() == [1, 0, 1, 1, 0, 0]


@for_each(INDEXER, "custom::npu_quant_lightning_indexer")
def test_the_indexer_sees_finished_entries(name):
    for _, a, _, (indices, values) in runs(name):
        assert values.shape == (0,)
        for row, (request, count) in enumerate([(0, 200), (1, 34), (1, 35), (1, 35)]):
            pages = a.block_table[request]
            keys = (a.key.double() * a.key_dequant_scale[..., None])[pages].view(-1, 128)[:count]
            products = (a.query[row].double() @ keys.T).relu()
            scores = (a.weights[row].double() * a.query_dequant_scale[row]) @ products
            k, got = min(64, count), indices[row, 0].tolist()
            assert got[k:] == [-1] * (64 - k)
            assert len(set(got[:k]) & set(range(count))) == k
            assert scores[got[:k]].min() >= scores.topk(k).values[-1] - 0.005 * scores.abs().max()


def unpacked(rows):
    """640 bytes: the rope, 448 codes and 7 exponents."""
    if rows.dtype != E4M3:
        return rows.double()
    exponents = rows[..., 576:583].view(torch.uint8).double().repeat_interleave(64, -1) - 127
    rope = rows[..., :128].contiguous().view(BF16)
    return torch.cat([rows[..., 128:576].double() * 2**exponents, rope.double()], -1)


@for_each(*both("npu_sparse_attn_sharedkv"), *both("npu_kv_quant_sparse_attn_sharedkv"))
def test_attention_takes_one_softmax(name):
    for label, a, _, (out, _) in runs(name):
        window, entries = (None if x is None else unpacked(x) for x in (a.ori_kv, a.cmp_kv))
        for row, (request, seen) in enumerate([(0, 2300), (1, 7), (1, 8), (1, 9)]):
            table = a.ori_block_table[request]
            rows = [row_at(window, table, t) for t in range(max(0, seen - 128), seen)]
            chosen = range(seen // 128) if label == "every entry" else []
            if label == "chosen entries":
                chosen = [j for j in a.cmp_sparse_indices[row, 0].tolist() if j >= 0]
            keys = torch.cat(
                rows + [row_at(entries, a.cmp_block_table[request], j) for j in chosen]
            )
            weights = (a.q[row].double() @ keys.T * 0.06).exp()
            close(out[row], weights @ keys / (weights.sum(1) + a.sinks.exp())[:, None], BF16)


def test_attention_leaves_rows_outside_every_request_unwritten():
    given = sample(ATTENTION, "the window alone")
    out, _ = call(ATTENTION, given, q=given["q"].repeat(2, 1, 1))
    assert out[:4].equal(call(ATTENTION, given)[0])
    assert out[4:].isnan().all()


@for_each(*both("kv_compress_epilog"))
def test_rows_of_640_bytes_are_written(name):
    for _, a, after, _ in runs(name):
        expected = a.kv_compress_cache.view(torch.uint8)
        for slot, x in ((5, a.x[0]), (0, a.x[2])):
            groups = x[:448].double().view(7, 64)
            powers = [math.ceil(math.log2(peak / 448)) for peak in groups.abs().amax(1)]
            codes = (groups / 2.0 ** torch.tensor(powers)[:, None]).float().to(E4M3).flatten()
            tail = torch.tensor([127 + power for power in powers] + [0] * 57, dtype=torch.uint8)
            expected[slot] = torch.cat([x[448:].view(torch.uint8), codes.view(torch.uint8), tail])
        assert after.kv_compress_cache.view(torch.uint8).equal(expected)


@for_each("_C_ascend::indexer_compress_epilog_v2", "custom::indexer_compress_epilog")
def test_fp8_index_keys_are_written(name):
    for _, a, after, _ in runs(name):
        codes, scales = after.indexer_compress_cache, after.indexer_compress_scale
        if scales is None:
            codes, scales = (x.contiguous() for x in codes.view(2, -1).split([16 * 128, 64], 1))
            codes, scales = codes.view(E4M3).view(32, 128), scales.view(F32).view(32, 1)
        expected = torch.zeros(32, 128)
        expected[[21, 0]] = a.x[[0, 2]].float()
        torch.testing.assert_close(scales, expected.abs().amax(1, True) / 448, rtol=1e-6, atol=0)
        torch.testing.assert_close(codes.float() * scales, expected, rtol=1 / 16, atol=1e-4)


def no_second_entry():
    indices = sample(ATTENTION)["cmp_sparse_indices"]
    indices[3, 0, 1] = -1
    return indices


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (ATTENTION, {"ori_win_left": 128}, "ori_win_left: expected 127, got 128"),
        (ATTENTION, {"cu_seqlens_q": ints(0, 2, 4)}, "metadata: expected the attention's plan"),
        (ATTENTION, {"cu_seqlens_q": ints(1, 2, 4)}, r"cu_seqlens_q\[0\]: .* rise from 0"),
        (ATTENTION, {"cmp_sparse_indices": no_second_entry}, r"indices\[3, 0, 1\]: .* finished"),
        (ATTENTION, {"cmp_sparse_indices": torch.zeros(4, 1, 64).int()}, "512 or 1024, got 64"),
        (ATTENTION, {"seqused_kv": ints(2305, 9)}, r"seqused_kv\[0\]: expected"),
        (ATTENTION, {"sinks": None}, "sinks: expected a tensor"),
        (ATTENTION, {"chip": "A5"}, "chip: expected A2 or A3"),
        (INDEXER, {"metadata": None}, "metadata: expected a tensor"),
        (INDEXER, {"actual_seq_lengths_query": ints(2, 4)}, "metadata: expected the indexer's"),
        (INDEXER, {"cmp_ratio": 3}, "cmp_ratio: expected 1, 2, 4"),
        (INDEXER, {"chip": "A5"}, "key: expected float8_e4m3fn, got int8"),
        (COMPRESSOR, {"norm_weight": torch.ones(512)}, "norm_weight: expected bfloat16"),
        (COMPRESSOR, {"coff": 1}, r"got \(512, 4, 1\)"),
        (COMPRESSOR, {"x": torch.ones(16, 512).bfloat16()}, "at least 1024, got 512"),
        (COMPRESSOR, {"start_pos": ints(190, 0)}, "start_pos"),
        (COMPRESSOR, {"state_block_table": ints(9, 5, 1).repeat(2, 1)}, r"table\[0, 1\]: exp"),
        (COMPRESSOR, {"seqused": ints(8, 9)}, r"seqused\[0\]: expected 0 to"),
        ("_C_ascend::npu_hc_pre_v2", {"x": torch.ones(2, 4, 256).bfloat16()}, "4096 or 7168"),
        (ROUTER, {"input_ids": torch.arange(36, 41)}, r"input_ids\[4\]: expected 0 to 39"),
        (ROUTER, {"tid2eid": None}, "tid2eid: expected a tensor"),
        (ROUTER, {"group_count": 8}, "group_count, with norm_type=2: expected 1"),
        (SCATTER, {"indices": ints(1, -1).repeat(4, 1)}, "indices, after the first"),
        ("custom::kv_compress_epilog", {"slot_mapping": ints(0, 1, 8)}, "expected -1 to 7, got 8"),
    ],
)
def test_limits(name, changes, message):
    given = sample(name)
    before = {each: x.clone() for each, x in given.items() if torch.is_tensor(x)}
    with pytest.raises(ParametersInvalid, match=message):
        call(name, given, **{each: x() if callable(x) else x for each, x in changes.items()})
    assert all(
        x.view(torch.uint8).equal(given[each].view(torch.uint8)) for each, x in before.items()
    )
