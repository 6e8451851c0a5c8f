"""The indexers, attention and the cache writers, against float64 oracles."""

import pytest
import torch
from operator_calls import (
    call,
    close,
    close_codes,
    close_dynamic,
    for_each,
    norm,
    runs,
    sample,
    turned,
    turned_pairs,
    written_rows,
)

BF16 = torch.bfloat16
QUERIES = [(0, 200), (1, 138), (1, 139), (1, 140)]  # each one's request, and the keys that it sees


@for_each(
    "npu::npu_lightning_indexer",
    "npu::npu_quant_lightning_indexer",
    "_C_ascend::npu_lightning_indexer",
    "_C_ascend::npu_lightning_indexer_quant",
    "custom_pypto::npu_lightning_indexer_pto",
)
def test_indexers(name):
    for _, a, _, results in runs(name):
        chosen = (results if torch.is_tensor(results) else results[0]).view(4, -1)
        query, key = a.query.double().view(4, 64, 128), a.key.double()
        if "quant" in name:
            query, key = (
                query * a.query_dequant_scale[..., None],
                key * a.key_dequant_scale[..., None],
            )
        queries = [(0, 199), (0, 200), (1, 139), (1, 140)] if "pto" in name else QUERIES
        for t, (request, seen) in enumerate(queries):
            keys = key[a.block_table[request]].view(-1, 128)[:seen]
            scores = (keys @ query[t].T).relu() @ a.weights.view(4, 64)[t].double()
            best = scores.topk(min(seen, a.sparse_count)).indices
            assert set(chosen[t].tolist()) - {-1} == set(best.tolist())


@for_each(
    "npu::npu_sparse_flash_attention",
    "npu::npu_kv_quant_sparse_flash_attention",
    "_C_ascend::npu_sparse_flash_attention",
    "_C_ascend::npu_kv_quant_sparse_flash_attention",
)
def test_attention(name):
    for _, a, _, results in runs(name):
        out, *statistics = [results] if torch.is_tensor(results) else results
        if "quant" in name:
            scales = a.key[..., 640:].view(torch.float32).repeat_interleave(128, -1)
            query = a.query
            key = torch.cat([a.key[..., :512] * scales, a.key[..., 512:640].view(BF16)], -1)
        else:
            query, key = torch.cat([a.query, a.query_rope], -1), torch.cat([a.key, a.key_rope], -1)
        for t, (request, _) in enumerate(QUERIES):
            keys = key[a.block_table[request]].view(-1, 576)[a.sparse_indices[t, 0]].double()
            logits = query[t].double() @ keys.T * 0.04
            close(out[t], logits.softmax(1) @ keys[:, :512], BF16)
            if a.return_softmax_lse:
                close(statistics[0][0, t], logits.amax(1), torch.float32)
                total = (logits - logits.amax(1, True)).exp().sum(1)
                close(statistics[1][0, t], total, torch.float32)
        assert {x.shape for x in statistics} <= {(1, 4, 16) if a.return_softmax_lse else (0,)}


def test_attention_update():
    for _, a, _, (out, lse) in runs("npu::npu_attention_update"):
        masses = [x.double().exp()[:, None] for x in a.lse]
        expected = sum(x * y for x, y in zip(masses, a.local_out, strict=True)) / sum(masses)
        close(out, expected, torch.float32, 1e-5)
        close(lse, sum(masses).log()[:, 0], torch.float32, 1e-5)


@for_each("npu::npu_scatter_nd_update_", "npu::npu_scatter_nd_update")
def test_scatter_nd_update(name):
    for _, a, after, y in runs(name):
        assert torch.equal(written_rows(a.input, y, a.indices, 128), a.updates)
        assert torch.equal(after.input, y if name.endswith("_") else a.input)


@for_each("npu::npu_scatter_pa_kv_cache", "npu::npu_scatter_pa_kv_cache_functional")
def test_scatter_pa_kv_cache(name):
    for mode, a, after, results in runs(name):
        assert torch.equal(a.key_cache, after.key_cache) == name.endswith("functional")
        key, value = results or (after.key_cache, after.value_cache)
        for old, new, rows in ((a.key_cache, key, a.key), (a.value_cache, value, a.value)):
            got = written_rows(old, new, a.slot_mapping, 128, 16 * (mode == "PA_NZ"))
            assert torch.equal(got, rows.flatten(1))


def test_store_kv_block():
    for _, _, after, _ in runs("_C_ascend::store_kv_block_metadata"):
        assert after.group_len.tolist() == [2, 2, 1, 0, 0, 0]
        assert after.group_key_idx.tolist() == [0, 2, 5, 0, 0, 0]
        assert after.group_key_cache_idx.tolist() == [14, 16, 40, 0, 0, 0]
    for _, a, after, _ in runs("_C_ascend::store_kv_block"):
        got = written_rows(a.key_cache_in, after.key_cache_in, [14, 15, 16, 17, 40], 128)
        assert torch.equal(got, a.key_in[[0, 1, 2, 3, 5], 0])


def test_gather_selection():
    for _, a, after, counts in runs("custom::npu_gather_selection_kv_cache"):
        assert counts.min() < 16  # some indices lie past their request's end
        for t, seen in enumerate([199, 200, 139, 140]):
            kept = [x for x in a.selection_topk_indices.view(4, 16)[t].tolist() if x < seen]
            status = after.selection_kv_block_status.view(4, 17)[t].tolist()
            assert status == kept + [-1] * (16 - len(kept)) + [len(kept)]
            assert counts[t] == len(kept)
            for small, full in (
                (after.selection_kv_cache, a.full_kv_cache),
                (after.selection_k_rope, a.full_k_rope),
            ):
                rows = full[a.full_kv_block_table[t // 2]].flatten(0, 1)[kept]
                assert torch.equal(small[a.selection_kv_block_table[t, 0], : len(kept)], rows)


def holds(got, expected, scale, steps=0.51):
    if scale is None:
        close(got, expected, BF16, steps / 50)
    else:
        close_codes(got, expected * scale, steps)


def test_kv_rmsnorm_rope_cache():
    for label, a, after, results in runs("npu::npu_kv_rmsnorm_rope_cache"):
        assert results[0] is after.k_cache
        assert results[1] is after.ckv_cache
        slots = a.index
        if label == "Norm":
            slots = slots + torch.tensor([[0], [32]])
        elif "BLK" in label:
            slots = [a.index[b * 2 + s // 16] + s % 16 for b in range(2) for s in range(20)]
        rope, latent = (
            turned_pairs(a.kv[..., 512:], a.cos, a.sin),
            norm(a.kv[..., :512], a.gamma, 0.5),
        )
        for old, new, rows, scale, result in (
            (a.k_cache, after.k_cache, rope, a.k_rope_scale, results[2]),
            (a.ckv_cache, after.ckv_cache, latent, a.c_kv_scale, results[3]),
        ):
            got = written_rows(old, new, slots, rows.shape[-1], 16 * ("NZ" in label))
            holds(got, rows.view(40, -1), scale)
            if a.is_output_kv:
                close(result, rows, BF16)


@pytest.mark.parametrize("label", ["Norm", "PA", "PA_NZ", "PA_BLK_BNSD"])
def test_slot_minus_one_is_skipped(label):
    given = sample("npu::npu_kv_rmsnorm_rope_cache", label)
    before = given["ckv_cache"].clone()
    call("npu::npu_kv_rmsnorm_rope_cache", given, index=torch.full_like(given["index"], -1))
    assert torch.equal(given["ckv_cache"], before)


@for_each("npu::npu_mla_prolog_v3", "npu::npu_mla_prolog_v3_functional")
def test_mla_prolog(name):
    for label, a, after, (query, query_rope, query_scale, c, c_scale, *copies) in runs(name):
        assert torch.equal(a.kv_cache, after.kv_cache) == bool(copies)
        kv_cache, kr_cache = copies or (after.kv_cache, after.kr_cache)
        x = a.token_x.double() * a.get("dequant_scale_x", 1)
        down, up, kv = (
            getattr(a, f"weight_{each}").double() * a.get(f"dequant_scale_w_{each}", 1)
            for each in ("dq", "uq_qr", "dkv_kr")
        )
        latent = norm(x @ down, a.rmsnorm_gamma_cq, 0.5) * a.get("qc_qr_scale", 1)
        if a.weight_quant_mode:
            close_dynamic(c, c_scale[:, 0], latent * a.get("smooth_scales_cq", 1), 1.5)
            latent = c.double() * c_scale
        elif a.query_norm_flag:
            close(c, latent, BF16)
        else:
            assert c.shape == c_scale.shape == (0,)
        heads = (latent @ up).view(4, 2, 192)
        absorbed = torch.einsum("tnd,ndl->tnl", heads[..., :128], a.weight_uk.double())
        rotated = turned_pairs(heads[..., 128:], a.rope_cos[:, None], a.rope_sin[:, None])
        if a.query_quant_mode:
            close_dynamic(query, query_scale[..., 0], absorbed, 1.5)
            close(query_rope, rotated * 20 / query_scale, BF16)
        else:
            close(query, absorbed, BF16, 0.02)
            close(query_rope, rotated, BF16, 0.02)

        key = norm(x @ kv[:, :512], a.rmsnorm_gamma_ckv, 1e-5) * a.get("kc_scale", 1)
        key_rope = turned_pairs(x @ kv[:, 512:], a.rope_cos, a.rope_sin)
        slots, page = range(4) if label == "TND" else a.cache_index, 16 * (label == "PA_NZ")
        if a.ckvkr_repo_mode:
            rows, tiles = written_rows(a.kv_cache, kv_cache, slots, 656), key.view(4, 4, 128)
            bound = tiles.abs().amax(-1, True) * 0.8
            codes, scales = rows[:, :512].view(4, 4, 128), rows[:, 640:].view(torch.float32)
            close_dynamic(codes, scales, tiles.clamp(-bound, bound))
            close(rows[:, 512:640].view(BF16), key_rope, BF16)
        else:
            holds(written_rows(a.kv_cache, kv_cache, slots, 512, page), key, a.quant_scale_ckv, 1.5)
            holds(
                written_rows(a.kr_cache, kr_cache, slots, 64, page), key_rope, a.quant_scale_ckr, 1
            )


@for_each("_C_ascend::mla_preprocess", "npu::mla_preprocess")
def test_mla_preprocess(name):
    def linear(x, tiles, scale, offset, bias, descale):
        codes = (x.double() / scale + offset).round().clamp(-128, 127).view(4, -1, 32)
        return (torch.einsum("tbk,bnk->tn", codes, tiles[0].double()) + bias) * descale

    for mode, a, after, _ in runs(name):
        down = linear(a.hiddenState, a.wdqkv, a.quant_scale0, a.quant_offset0, a.bias0, a.descale0)
        latent = norm(down[:, 576:], a.gamma1, 1e-6) + a.beta1
        if a.enable_inner_out:
            close(after.inner_out, latent, BF16)
        up = linear(latent, a.wuq, a.quant_scale1, a.quant_offset1, a.bias1, a.descale1).view(
            4, 2, -1
        )
        query = torch.einsum("tnd,ndl->tnl", up[..., :128], a.wuk.double())
        int8, page = "int8" in mode, 128 * ("nz" in mode)
        holds(after.q_out0, query, a.q_nope_scale[:, None] if int8 else None, 2 if int8 else 1)
        rotated = turned(up[..., 128:160], up[..., 160:], a.cos[:, None], a.sin[:, None])
        close(after.q_out1, rotated, BF16, 0.02)
        key = written_rows(a.kv_cache, after.kv_cache, a.slotmapping, 512, page)
        holds(
            key,
            norm(down[:, :512], a.gamma2, 1e-6),
            1 / a.ctkv_scale.double() if int8 else None,
            1.5,
        )
        key_rope = written_rows(a.kv_cache_rope, after.kv_cache_rope, a.slotmapping, 64, page)
        close(key_rope, turned(down[:, 512:544], down[:, 544:576], a.cos, a.sin), BF16)


def test_indexer_prolog():
    for _, a, after, (codes, scales, weights) in runs(
        "custom_pypto::npu_lightning_indexer_prolog_pto"
    ):
        x, angles = a.token_x.double(), (a.cos_idx_rope[:, None], a.sin_idx_rope[:, None])
        query = ((a.q_norm.float() @ a.wq_b.float()) * a.q_norm_scale * a.wq_b_scale.T).view(
            4, 64, -1
        )
        key = (x @ a.wk.double())[:, None]
        key = (key - key.mean(-1, True)) / key.std(-1, correction=0, keepdim=True)
        key = key * a.ln_gamma_k + a.ln_beta_k
        key_codes = written_rows(a.idx_k_cache, after.idx_k_cache, a.idx_k_cache_index, 128)
        key_scales = written_rows(
            a.idx_k_scale_cache, after.idx_k_scale_cache, a.idx_k_cache_index, 1
        )
        for y, matrix, got in (
            (query, a.hadamard_q, (codes, scales[..., 0])),
            (key, a.hadamard_k, (key_codes[:, None], key_scales)),
        ):
            y = torch.cat([turned_pairs(y[..., :64], *angles), y[..., 64:]], -1) @ matrix.double()
            close_dynamic(*got, y, 2)
        close(weights, x @ a.weights_proj.double() / 8 / 128**0.5, torch.float16)


def test_vllm_ascends_own_indexer_has_none_of_canns_limits():
    name = "_C_ascend::npu_lightning_indexer_quant"
    given = sample(name)
    given |= {each: given[each][:, :32] for each in ("query", "weights", "query_dequant_scale")}
    strided = given["key"].repeat(1, 1, 1, 2)[..., :128]
    assert torch.equal(call(name, given, cann="9.0", key=strided), call(name, given))
